"""Prints lines, errors and tables, with nothing in them that could steer a terminal."""

import json
import sys
from collections.abc import Iterable, Sequence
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


def moment(text: str | None) -> str:
    """One of the API's times, which are in UTC, to the minute."""
    return f"{text[:10]} {text[11:16]}Z" if text else ""


def when(time: str) -> str:
    """The same, to the second."""
    return f"{time[:19]}Z"
