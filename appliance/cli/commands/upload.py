"""`fumehood upload`: the files that `run --copy` and `image import` have sent ahead."""

from typing import Annotated

import typer

from appliance.cli import options
from appliance.cli.printing import byte_size, moment, print_table, say, say_json
from appliance.cli.remote import connect, segment

upload = typer.Typer(no_args_is_help=True, help="List and delete the files that were sent for tasks and images.")


@upload.command("list")
def list_uploads(
    agent: options.Owner = None,
    as_json: options.Json = False,
) -> None:
    """List uploads, newest first. They count against their owner's quota until they expire or are deleted."""
    found = sorted(connect().pages("uploads/", owner=agent), key=lambda one: one["created_at"], reverse=True)
    if as_json:
        for one in found:
            say_json(one)
        return
    rows = [
        (one["id"], one["owner"], byte_size(one["size"]), moment(one["created_at"]), "yes" if one["in_use"] else "no")
        for one in found
    ]
    print_table(("ID", "OWNER", "SIZE", "RECEIVED", "IN USE"), rows)


@upload.command()
def delete(ids: Annotated[list[str], typer.Argument(metavar="ID...", help="The uploads' ids.")]) -> None:
    """Delete uploads that no unfinished task or import needs."""
    client = connect()
    for id in ids:
        client.delete(f"uploads/{segment(id)}/")
        say(f"deleted upload {id}")


def register(app: typer.Typer) -> None:
    app.add_typer(upload, name="upload")
