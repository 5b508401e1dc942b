"""The errors that a person or a program is meant to read, whichever interface they use."""

import difflib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Fault:
    """One thing that is wrong with an input, and where."""

    message: str
    field: str = ""
    line: int | None = None

    def __str__(self) -> str:
        place = [f"line {self.line}" if self.line else "", self.field]
        return ": ".join([*filter(None, place), self.message])


class Problem(Exception):
    """A message that names the thing, the cause and the way out. It is shown without a traceback."""

    status = 500
    code = "error"

    def __init__(self, message: str = "", *, field: str = "", faults: Iterable[Fault] = ()) -> None:
        self.faults = list(faults) or [Fault(message, field)]
        super().__init__(message or "\n".join(map(str, self.faults)))


class Invalid(Problem):
    status, code = 400, "invalid"


class Unauthenticated(Problem):
    status, code = 401, "unauthenticated"


class Forbidden(Problem):
    status, code = 403, "forbidden"


class NotFound(Problem):
    status, code = 404, "not_found"


class Conflict(Problem):
    status, code = 409, "conflict"


class TooLarge(Problem):
    status, code = 413, "too_large"


class TooMany(Problem):
    status, code = 429, "too_many"


class Unavailable(Problem):
    status, code = 503, "unavailable"


def parse_each(parse: Callable[[str], T], texts: Iterable[str], field: str, faults: list[Fault]) -> list[T]:
    """Parse each text. One that `parse` refuses is left out, and added to `faults` at `field[N]`."""
    parsed = []
    for position, text in enumerate(texts):
        try:
            parsed.append(parse(text))
        except Invalid as error:
            faults.append(Fault(str(error), f"{field}[{position}]"))
    return parsed


def nearest(name: str, known: Iterable[str]) -> str:
    """Return the end of a message about a mistyped name: `; did you mean "coding"?`, or nothing."""
    spellings = {word.lower(): word for word in known}
    # At this cutoff, one slip in a word of four letters is still near, and `alerts` is not near `agents`.
    close = difflib.get_close_matches(name[:200].lower(), spellings, n=1, cutoff=0.75)
    return f'; did you mean "{spellings[close[0]]}"?' if close else ""
