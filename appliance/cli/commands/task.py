"""`fumehood task`: tasks that were submitted earlier, or by others."""

import shlex
from itertools import islice
from typing import Annotated

import typer

from appliance.cli import options
from appliance.cli.printing import moment, print_fields, print_table, say_json
from appliance.cli.remote import connect, segment

task = typer.Typer(no_args_is_help=True, help="List, read and cancel tasks.")

Id = Annotated[str, typer.Argument(help="The task's id.")]


@task.command("list")
def list_tasks(
    state: Annotated[str | None, typer.Option(help="Such as running.")] = None,
    agent: options.Owner = None,
    labels: options.LabelFilters = None,
    search: options.Search = None,
    limit: Annotated[int, typer.Option(min=1, help="The most to show.")] = 30,
    as_json: options.Json = False,
) -> None:
    """List tasks, newest first."""
    found = islice(connect().pages("tasks/", state=state, owner=agent, label=labels, q=search), limit)
    if as_json:
        for one in found:
            say_json(one)
        return
    fields = ("id", "state", "owner", "profile", "runtime")
    rows = [[*map(one.get, fields), moment(one["created_at"]), shlex.join(one["command"])[:60]] for one in found]
    print_table([*map(str.upper, fields), "SUBMITTED", "COMMAND"], rows)


@task.command()
def show(id: Id, as_json: options.Json = False) -> None:
    """Print all that is known of a task: its state, why it ended, its command, sizes, labels and times."""
    print_fields(connect().get(f"tasks/{segment(id)}/"), as_json)


@task.command()
def output(id: Id) -> None:
    """Pass on a task's stdout and stderr unchanged, until it ends."""
    from appliance.cli.following import relay

    relay(connect(), f"tasks/{segment(id)}/stream/")


@task.command()
def cancel(id: Id, why: Annotated[str, typer.Option(help="For the audit trail.")] = "") -> None:
    """Cut a task's egress and end it."""
    client, route = connect(), f"tasks/{segment(id)}/"
    client.post(f"{route}cancel/", {"why": why})
    print(f"task {id} is {client.get(route, wait=30)['state']}")


def register(app: typer.Typer) -> None:
    app.add_typer(task, name="task")
