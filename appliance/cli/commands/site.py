"""`fumehood apply` and `fumehood export` read and write `site.yaml`."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from appliance.cli.remote import connect
from appliance.errors import Invalid, TooLarge
from appliance.logs import printable

_LARGEST = 4 * 2**20
_SHOWN = 10
_PLANNED = {"created": "create", "changed": "change"}
_COLOURS = {"+": "green", "-": "red"}


def apply(
    file: Annotated[Path, typer.Argument(help="The site file, or - for standard input.", allow_dash=True)],
    check: Annotated[bool, typer.Option("--check", help="Print the difference, and change nothing.")] = False,
    check_token: Annotated[
        str | None,
        typer.Option(metavar="TOKEN", help="From --check. Refuse any change other than the one that it showed."),
    ] = None,
) -> None:
    """Apply a site.yaml: all of it or nothing. What the file omits is kept."""
    with nullcontext(sys.stdin.buffer) if str(file) == "-" else file.open("rb") as source:
        data = source.read(_LARGEST + 1)
    if len(data) > _LARGEST:
        raise TooLarge(f"{file}: a site file is limited to {_LARGEST >> 20} MiB")
    client = connect()
    try:
        headers = {"Content-Type": "application/yaml"}
        params = {"check": check} if check_token is None else {"check": check, "check_token": check_token}
        outcome = client.post("site/apply/", content=data, headers=headers, params=params)
    except Invalid as error:
        raise Invalid("\n".join([*(f"{file}: {fault}" for fault in error.faults), "nothing was changed"])) from None

    for change in outcome["changes"]:
        verb = f"would {_PLANNED[change['action']]}" if check else change["action"]
        typer.secho(f"{verb} {change['subject'].replace(':', ' ')}", bold=check)
        for line in change["diff"] if check else ():
            typer.secho(f"  {printable(line)}", fg=_COLOURS.get(line[:1]))
        if change["note"]:
            typer.secho(f"  note: {change['note']}", fg="yellow")
    for section, names in outcome["omitted"].items():
        shown = names if check else names[:_SHOWN]
        more = f" and {len(names) - len(shown):,} more" if len(shown) < len(names) else ""
        print(f"kept, though not in the file: {section} {', '.join(shown)}{more}", file=sys.stderr)
    for warning in outcome["warnings"]:
        print(printable(f"fumehood: warning: {file}: {warning}"), file=sys.stderr)
    count = len(outcome["changes"])
    if check and count:
        print(f"to apply exactly this, add --check-token {outcome['check_token']}")
    made = f"{count} change{'s' * (count != 1)} {'to make' if check else 'made'}" if count else "no changes"
    print(f"{made}; {outcome['unchanged']} unchanged")


def export() -> None:
    """Print the configuration as a site.yaml that applies with no change."""
    sys.stdout.buffer.write(connect().request("GET", "site/export/").content)


def register(app: typer.Typer) -> None:
    app.command()(apply)
    app.command()(export)
