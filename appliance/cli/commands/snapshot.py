"""`fumehood snapshot`: saved sandboxes that others start from."""

from typing import Annotated

import typer

from appliance.cli import options
from appliance.cli.printing import moment, print_fields, print_table, say, say_json
from appliance.cli.remote import connect, segment
from appliance.errors import Conflict

snapshot = typer.Typer(no_args_is_help=True, help="Save a sandbox under a name, and start others from it.")

_NAME_OR_ID = "The name of one of your own, or an id."


@snapshot.command()
def create(
    sandbox: Annotated[str, typer.Argument(help="The id of your running or paused sandbox.")],
    name: Annotated[str, typer.Argument(help="The name to give to --snapshot later.")],
    replace: Annotated[bool, typer.Option("--replace", help="Take the place of your snapshot of that name.")] = False,
) -> None:
    """Save a sandbox's memory, processes and disk. The sandbox goes on as it was."""
    client = connect()
    made = client.post("snapshots/", {"sandbox": sandbox, "name": name, "replace": replace})
    while made["state"] == "saving":
        made = client.get(f"snapshots/{made['id']}/", wait=30)
    if made["state"] != "ready":
        raise Conflict(f'snapshot "{name}" could not be saved: {made["error"]}')
    say(f"saved snapshot {name} ({made['size_mib']:,} MiB)")


@snapshot.command("list")
def list_snapshots(agent: options.Owner = None, as_json: options.Json = False) -> None:
    """List snapshots, newest first. They count against their owner's paused_mib."""
    found = connect().pages("snapshots/", owner=agent)
    if as_json:
        for one in found:
            say_json(one)
        return
    fields = ("name", "id", "state", "owner", "image")
    rows = [[*map(one.get, fields), f"{one['size_mib']:,} MiB", moment(one["created_at"])] for one in found]
    print_table([*map(str.upper, fields), "SIZE", "CREATED"], rows)


@snapshot.command()
def show(name: Annotated[str, typer.Argument(help=_NAME_OR_ID)], as_json: options.Json = False) -> None:
    """Print all that is known of a snapshot: its state, source, image and sizes."""
    print_fields(connect().get(f"snapshots/{segment(name)}/"), as_json)


@snapshot.command()
def remove(names: Annotated[list[str], typer.Argument(metavar="NAME...", help=_NAME_OR_ID)]) -> None:
    """Remove snapshots. Work that started from them goes on."""
    client = connect()
    for name in names:
        client.delete(f"snapshots/{segment(name)}/")
        say(f"removed snapshot {name}")


def register(app: typer.Typer) -> None:
    app.add_typer(snapshot, name="snapshot")
