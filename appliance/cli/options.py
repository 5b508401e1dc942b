"""Options that several commands take."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from appliance.errors import Invalid

Json = Annotated[bool, typer.Option("--json", help="Print JSON, one document a line.")]
Data = Annotated[Path | None, typer.Option(help="The data folder, if not that of this host's appliance.")]

# With these a task or a sandbox is asked for. One that is not given is left to the role's defaults.
Profile = Annotated[str | None, typer.Option(help="The egress profile.", metavar="NAME")]
Secrets = Annotated[list[str] | None, typer.Option("--secret", help="A secret to use. Repeatable.", metavar="NAME")]
Image = Annotated[str | None, typer.Option(help="The image.", metavar="NAME")]
Snapshot = Annotated[
    str | None, typer.Option(help="Start from this snapshot of yours, with its image and sizes.", metavar="NAME")
]
Env = Annotated[list[str] | None, typer.Option(help="A variable. Repeatable.", metavar="NAME=VALUE")]
Labels = Annotated[list[str] | None, typer.Option("--label", help="A label. Repeatable.", metavar="NAME=VALUE")]
Timeout = Annotated[int | None, typer.Option(help="The most seconds that it runs.", metavar="S")]
Vcpus = Annotated[int | None, typer.Option(help="Virtual CPUs.", metavar="N")]
Memory = Annotated[int | None, typer.Option("--memory-mib", help="Memory.", metavar="N")]
Disk = Annotated[int | None, typer.Option("--disk-mib", help="Scratch disk.", metavar="N")]
Workdir = Annotated[str | None, typer.Option(help="The working directory in the guest.", metavar="DIR")]
Root = Annotated[bool, typer.Option("--root", help="Run as the guest's root.")]

# With these a list of tasks or sandboxes is narrowed.
Owner = Annotated[str | None, typer.Option("--agent", help="Only this agent's or user's.", metavar="NAME")]
LabelFilters = Annotated[
    list[str] | None, typer.Option("--label", help="Only those with this label. Repeatable.", metavar="NAME[=VALUE]")
]
Search = Annotated[
    str | None, typer.Option(help="Words to find in the owner, profile, image, labels or command.", metavar="WORDS")
]

# What follows the program's name is the program's, flags included.
COMMAND_FOLLOWS = {"allow_interspersed_args": False}


def given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def pairs(texts: list[str] | None, flag: str) -> dict[str, str] | None:
    for text in texts or ():
        if "=" not in text:
            hint = f'; to pass on your own, write {flag} {text}="${text}"' if text in os.environ else ""
            raise Invalid(f"{flag} takes NAME=VALUE, not {text!r}{hint}")
    return dict(text.split("=", 1) for text in texts) if texts else None
