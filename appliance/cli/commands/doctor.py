"""`fumehood doctor`"""

from typing import Annotated

import typer

from appliance import environment
from appliance.errors import Problem


def doctor(
    containment: Annotated[
        bool, typer.Option("--containment", help="Try each known way out of a real sandbox, and print a table.")
    ] = False,
) -> None:
    """Say what this host has, which runtime it gets, and how to get the better one."""
    if containment:
        from appliance.cli.containment import run

        raise typer.Exit(0 if run() else 1)

    from appliance.cli.host import local_layout
    from appliance.machines import host
    from appliance.machines.client import Launcher, LauncherDown

    facts = host.facts()
    for fact in facts:
        print(f"{'ok' if fact.ok else 'MISSING':8} {fact.name:12} {fact.found}")
    total, available = host.memory_mib()
    print(f"{'':8} {'memory':12} {available} of {total} MiB are available\n")

    layout = local_layout()
    try:
        running = Launcher(layout.launcher_socket).status()
        runtime = running.runtime
        print(f"The appliance in {layout.root} is running on {runtime} {running.runtime_version}.")
    except LauncherDown:
        runtime = _chosen()
    if runtime == "qemu":
        print("QEMU emulates the CPU. That is slow and is no security boundary: use it for trials only.")
    if lacking := [fact for fact in facts if not fact.ok and (fact.needed_by == "firecracker" or not runtime)]:
        print("To get Firecracker:" if runtime else "To get a runtime:")
        for fact in lacking:
            print(f"  {fact.name}: {fact.remedy}")
    raise typer.Exit(0 if runtime else 1)


def _chosen() -> str:
    from appliance.machines.host import choose_runtime

    try:
        runtime = choose_runtime(environment.text("RUNTIME", "auto"))
    except Problem as error:
        print(f"No runtime can be used: {error}")
        return ""
    print(f"This host gets the runtime {runtime}.")
    return runtime


def register(app: typer.Typer) -> None:
    app.command()(doctor)
