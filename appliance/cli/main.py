"""Gathers the subcommands, and turns expected errors into one line and an exit code."""

import importlib
import pkgutil
import sys
from typing import Annotated

import typer

from appliance import __version__
from appliance.cli import commands, usage
from appliance.cli.printing import complain
from appliance.errors import Problem


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fumehood {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run AI agents' code in microVMs, behind a default-deny, audited egress gateway."""


def build() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, callback=_options)
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").register(app)
    return app


def main() -> None:
    command = typer.main.get_command(build())
    usage.reword(command)
    try:
        command(prog_name="fumehood")
    except (Problem, OSError) as error:
        complain(error)
        sys.exit(1)
