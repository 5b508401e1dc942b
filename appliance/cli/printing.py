"""Prints lines, errors and tables, with nothing in them that could steer a terminal."""

import json
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from appliance.logs import printable


def say(line: str) -> None:
    print(printable(line))


def say_json(document: Any) -> None:
    print(json.dumps(document).replace("\x7f", "\\u007f"))  # The one control character that JSON leaves as it is.


def complain(error: Exception) -> None:
    if isinstance(error, OSError) and error.strerror:
        message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    else:
        message = str(error)
    for line in message.split("\n"):
        print(f"fumehood: {printable(line)}", file=sys.stderr)


def print_table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [list(heads), *([printable(str(cell or "-")) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def print_fields(document: Mapping[str, Any], as_json: bool = False) -> None:
    """Print one field to a line, under the API's names, leaving out those that are empty."""
    if as_json:
        say_json(document)
        return
    texts = {name: text for name, value in document.items() if (text := _as_text(value))}
    width = max(map(len, texts), default=0)
    for name, text in texts.items():
        say(f"{name:{width}}  {text}")


def _as_text(value: Any) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case list():
            return shlex.join(map(str, value))
        case dict():
            return ", ".join(f"{name}={_as_text(one)}" for name, one in value.items() if one is not None)
    return str(value)


def byte_size(size: int) -> str:
    return f"{size / 2**20:.1f} MiB" if size >= 2**17 else f"{size:,} B"


def moment(text: str | None) -> str:
    """Format a time from the API, which is in UTC, to the minute."""
    return f"{text[:10]} {text[11:16]}Z" if text else ""


def when(time: str) -> str:
    """Format a time from the API to the second."""
    return f"{time[:19]}Z"
