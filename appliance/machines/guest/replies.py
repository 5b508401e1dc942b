"""The values that the agent's replies become, and the checks that they pass on the way."""

import math
import posixpath
import signal
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from appliance.machines.guest.errors import GuestMisbehaved

T = TypeVar("T")

MAX_PATH = 4096
_YEAR_9999 = 253_370_764_800


class Fields:
    """A JSON object from the guest. Each accessor returns a value of the promised type and size, or raises."""

    def __init__(self, document: object) -> None:
        if not isinstance(document, dict):
            raise GuestMisbehaved("the sandbox's agent sent something other than an object")
        self.raw: dict[str, Any] = document

    def bad(self, name: str) -> GuestMisbehaved:
        return GuestMisbehaved(f'the sandbox\'s agent sent an unusable "{name}"')

    def flag(self, name: str) -> bool:
        value = self.raw.get(name)
        if not isinstance(value, bool):
            raise self.bad(name)
        return value

    def integer(self, name: str, low: int = 0, high: int = 2**63 - 1) -> int:
        value = self.raw.get(name)
        if type(value) is not int or not low <= value <= high:
            raise self.bad(name)
        return value

    def seconds(self, name: str) -> float:
        value: Any = self.raw.get(name)
        if type(value) not in (int, float) or not 0 <= value <= _YEAR_9999 or math.isnan(value):
            raise self.bad(name)
        return float(value)

    def text(self, name: str, longest: int = MAX_PATH) -> str:
        return self._text(name, self.raw.get(name), longest)

    def texts(self, name: str, most: int) -> list[str]:
        return [self._text(name, item, MAX_PATH) for item in self._list(name, most)]

    def choice(self, name: str, choices: Collection[str]) -> str:
        if (value := self.text(name)) not in choices:
            raise self.bad(name)
        return value

    def path(self, name: str) -> str:
        """An absolute path with no empty, `.` or `..` segment."""
        value = self.text(name)
        first, *segments = value.split("/")
        if value != "/" and (first or not segments or {"", ".", ".."} & set(segments)):
            raise self.bad(name)
        return value

    def each(self, name: str, parse: Callable[["Fields"], T], most: int) -> list[T]:
        return [parse(Fields(item)) for item in self._list(name, most)]

    def optional(self, name: str, parse: Callable[["Fields"], T]) -> T | None:
        return None if self.raw.get(name) is None else parse(Fields(self.raw[name]))

    def _list(self, name: str, most: int) -> list[object]:
        value = self.raw.get(name)
        if not isinstance(value, list) or len(value) > most:
            raise self.bad(name)
        return value

    def _text(self, name: str, value: object, longest: int) -> str:
        if not isinstance(value, str) or len(value) > longest or "\0" in value:
            raise self.bad(name)
        try:
            value.encode()
        except UnicodeEncodeError:
            raise self.bad(name) from None
        return value


@dataclass(frozen=True)
class Exit:
    """How a command ended. A signal is 128 + its number; 127 is a missing program, 126 one that cannot run.

    `out_of_memory` says that one of its processes was killed for want of memory. It is None if the agent cannot tell.
    """

    code: int
    timed_out: bool
    seconds: float
    out_of_memory: bool | None = None

    @classmethod
    def parse(cls, fields: Fields) -> Self:
        starved = fields.flag("out_of_memory") if "out_of_memory" in fields.raw else None
        return cls(fields.integer("code", 0, 255), fields.flag("timed_out"), fields.seconds("seconds"), starved)

    def memory_note(self, memory_mib: int) -> str:
        """What to tell the caller about the part that memory had in this ending, if anything."""
        if self.out_of_memory:
            return f"memory ran out, and a process was killed; the VM has {memory_mib} MiB"
        if self.out_of_memory is None and self.code == 128 + signal.SIGKILL and not self.timed_out:
            return "it was killed, and an agent from Fumehood 0.1.0 cannot tell whether memory ran out"
        return ""


@dataclass(frozen=True)
class Command:
    """A command that was started. `argv` is shortened for display; `exit` is None while it runs."""

    id: str
    pid: int
    argv: list[str]
    cwd: str
    user: str
    tag: str
    terminal: bool
    exit: Exit | None

    @classmethod
    def parse(cls, fields: Fields) -> Self:
        return cls(
            id=fields.text("id", 128),
            pid=fields.integer("pid", 1, 2**22),
            argv=fields.texts("argv", 64),
            cwd=fields.text("cwd"),
            user=fields.text("user", 256),
            tag=fields.text("tag", 256),
            terminal=fields.flag("terminal"),
            exit=fields.optional("exit", Exit.parse),
        )


@dataclass(frozen=True)
class Output:
    """A piece of a command's output, and the offsets at which to read on.

    `exit` is set only when the command has ended and nothing is left to read. `truncated` says that bytes were
    dropped: those past the cap, or old ones that made room in the spool. A terminal's output is all in `stdout`.
    """

    stdout: bytes
    stderr: bytes
    stdout_offset: int
    stderr_offset: int
    truncated: bool
    exit: Exit | None


@dataclass(frozen=True)
class Entry:
    """A name in the guest's file system. `kind` is file, directory or other: for a link, that of its target.

    `link_target` is a link's text, and `leads_to` the absolute path at which it ends. An agent from 0.1.0 does not
    give the latter, so it is then worked out from the text, without following further links.
    """

    path: str
    kind: str
    size: int
    mode: int
    owner: str
    group: str
    modified: float
    link_target: str
    leads_to: str = ""

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2] or "/"

    @classmethod
    def parse(cls, fields: Fields) -> Self:
        path, target = fields.path("path"), fields.text("link_target")
        by_text = target and posixpath.normpath(posixpath.join(posixpath.dirname(path), target))
        return cls(
            path=path,
            kind=fields.choice("kind", ("file", "directory", "other")),
            size=fields.integer("size"),
            mode=fields.integer("mode", 0, 0o7777),
            owner=fields.text("owner", 256),
            group=fields.text("group", 256),
            modified=fields.seconds("modified"),
            link_target=target,
            leads_to=fields.text("leads_to") if "leads_to" in fields.raw else by_text,
        )


@dataclass(frozen=True)
class Change:
    """What a watcher saw: create, write, remove, rename or chmod, of a name relative to the watched folder."""

    name: str
    kind: str

    @classmethod
    def parse(cls, fields: Fields) -> Self:
        return cls(fields.text("name"), fields.choice("kind", ("create", "write", "remove", "rename", "chmod")))


@dataclass(frozen=True)
class Sample:
    """A guest's use of its machine at one time. Sizes are in bytes."""

    time: float
    cpu_permille: int
    memory_total: int
    memory_used: int
    memory_cached: int
    disk_total: int
    disk_used: int

    @classmethod
    def parse(cls, fields: Fields) -> Self:
        sizes = ("memory_total", "memory_used", "memory_cached", "disk_total", "disk_used")
        return cls(fields.seconds("time"), fields.integer("cpu_permille", 0, 1000), *map(fields.integer, sizes))
