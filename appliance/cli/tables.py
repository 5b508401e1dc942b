"""Prints rows in columns, with nothing in them that could steer a terminal."""

from collections.abc import Iterable, Sequence

from appliance.logs import printable


def print_table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [list(heads), *([printable(str(cell or "-")) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def moment(text: str | None) -> str:
    """One of the API's times, which are in UTC, to the minute."""
    return f"{text[:10]} {text[11:16]}Z" if text else ""
