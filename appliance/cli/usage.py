"""Has help name what to type, such as `--copy PATH`, where Typer would print a Python type, such as `<list[Path]>`."""

from functools import partial
from typing import Any

from typer.core import TyperArgument, TyperOption

_PLACEHOLDERS = {"str": "TEXT", "int": "N", "float": "N", "int range": "N", "float range": "N"}


def reword(command: Any) -> None:
    """Change the help of `command` and of all below it. Typer has no setting for this, so its methods are replaced."""
    for parameter in command.get_params(command.context_class(command)):
        parameter.display_type = partial(_placeholder, parameter)
        if isinstance(parameter, TyperArgument):
            parameter.metavar = parameter.metavar or str(parameter.name).upper() + "..." * (parameter.nargs != 1)
            parameter.get_usage_pieces = partial(_usage, parameter)  # type: ignore[method-assign]
    for below in getattr(command, "commands", {}).values():
        reword(below)


def _placeholder(parameter: TyperArgument | TyperOption, ctx: Any) -> str:
    kind = type(parameter).display_type(parameter, ctx).strip("<>").removeprefix("list[").removesuffix("]")
    if "|" in kind:
        return kind
    if isinstance(parameter, TyperArgument) or parameter.is_flag:
        return ""
    return _PLACEHOLDERS.get(kind, kind.upper())


def _usage(argument: TyperArgument, ctx: Any) -> list[str]:
    return [str(argument.metavar) if argument.required else f"[{argument.metavar}]"]
