"""Starts each command once, and remembers it."""

import os
import signal
import threading
import time

from .command import Command, Plumbing
from .defaults import Defaults
from .files import make_folders
from .spawner import Spawner
from .spool import Spool, Stream
from .wire import Document, Refusal, Wire, shown

MOST_RUNNING = 256
MOST_REMEMBERED = 512
_SHOWN_ARGUMENTS = 2000
# The next child is forked this long after a command's end, once the host has had its answer.
_RESTOCK_DELAY = 0.05


class Commands:
    def __init__(self, spawner: Spawner, spool: Spool, defaults: Defaults) -> None:
        self._spawner, self._spool, self._defaults = spawner, spool, defaults
        self._starting = threading.Lock()
        self._lock = threading.Lock()
        self._commands: dict[str, Command] = {}
        self._ended: list[str] = []
        self._forgotten: set[str] = set()

    def start(self, _: Wire | None, id: str, **order: object) -> Document:
        with self._starting:
            if id in self._forgotten:
                raise Refusal("conflict", f"command {id} has already run")
            command = self._commands.get(id) or self._launch(id, **order)  # type: ignore[arg-type]
        return command.describe()

    def _launch(
        self,
        id: str,
        argv: list[str],
        env: dict[str, str],
        output_limit: int,
        cwd: str | None = None,
        user: str | None = None,
        timeout: float | None = None,
        stdin: bool = False,
        terminal: list[int] | None = None,
        tag: str = "",
        make_cwd: bool = False,
    ) -> Command:
        if len(self._commands) - len(self._ended) >= MOST_RUNNING:
            raise Refusal("too_many", f"the sandbox already runs {MOST_RUNNING} commands")
        account = self._defaults.account(user)
        env = self._defaults.environment(account, bool(terminal), env)
        _check(id, argv, env, tag)
        folder = self._defaults.resolve(cwd or ".", account)
        if make_cwd or not cwd:
            make_folders(folder, account)
        if not os.path.isdir(folder):
            raise Refusal("invalid", f"the working directory {shown(folder)} is not a folder in the sandbox")
        plumbing = Plumbing(account, stdin, terminal)
        try:
            child = self._spawner.take()
        except OSError:
            plumbing.close()
            raise
        facts = {
            "id": id,
            "pid": child.pid,
            "argv": _shortened(argv),
            "cwd": shown(folder),
            "user": account.name[:256],
            "tag": tag,
            "terminal": bool(terminal),
        }
        command = Command(facts, child, plumbing, [Stream(self._spool, output_limit) for _ in range(2)], self._lock)
        with self._lock:
            self._commands[id] = command
        try:
            threading.Thread(target=self._follow, args=(command, timeout), daemon=True).start()
        except RuntimeError:
            with self._lock:
                del self._commands[id]
            plumbing.close()
            child.close()
            raise Refusal("too_many", "the sandbox has no memory left for another command") from None
        identity = {"uid": account.uid, "gid": account.gid, "groups": account.groups}
        try:
            child.execute(plumbing.theirs, argv=argv, env=env, cwd=folder, terminal=bool(terminal), **identity)
        finally:
            plumbing.close_theirs()
        return command

    def _follow(self, command: Command, timeout: float | None) -> None:
        command.follow(timeout)
        with self._starting, self._lock:
            self._ended.append(command.facts["id"])
            if len(self._ended) > MOST_REMEMBERED:
                oldest = self._ended.pop(0)
                self._forgotten.add(oldest)
                for stream in self._commands.pop(oldest).streams:
                    stream.discard()
        time.sleep(_RESTOCK_DELAY)
        self._spawner.restock()
        command.linger()

    def rehearse(self, argv: list[str]) -> None:
        """Runs a command to its end, and keeps no record of it."""
        id = f"rehearsal-{time.monotonic_ns()}"
        self.start(None, id, argv=argv, env={}, output_limit=0, cwd="/", timeout=15)
        self._find(id).read([0, 0], 20, True)
        while id not in self._ended:
            time.sleep(0.005)
        with self._starting, self._lock:
            self._ended.remove(id)
            del self._commands[id]

    def _find(self, id: str) -> Command:
        if command := self._commands.get(id):
            return command
        if id in self._forgotten:
            raise Refusal("conflict", f"command {id} ended too long ago; the latest {MOST_REMEMBERED} are kept")
        raise Refusal("not_found", f"the sandbox has no command {id}")

    def read(self, wire: Wire, id: str, offsets: list[int], patience: float, lazy: bool) -> None:
        if min(offsets) < 0:
            raise Refusal("invalid", "an offset cannot be negative")
        wire.send(*self._find(id).read(offsets, patience, lazy))

    def write_stdin(self, wire: Wire, id: str, close: bool) -> Document:
        self._find(id).write(wire.data, close)
        return {}

    def offer_stdin(self, wire: Wire, id: str, patience: float) -> Document:
        return {"taken": self._find(id).offer(wire.data, patience)}

    def signal(self, _: Wire, id: str, number: int) -> Document:
        if not 0 < number < signal.NSIG:
            raise Refusal("invalid", f"there is no signal {number}")
        return {"running": self._find(id).signal(number)}

    def resize(self, _: Wire, id: str, columns: int, rows: int) -> Document:
        self._find(id).resize(columns, rows)
        return {}

    def describe_all(self, _: Wire) -> Document:
        with self._lock:
            return {"commands": [command.describe() for command in self._commands.values()]}


def _check(id: str, argv: list[str], env: dict[str, str], tag: str) -> None:
    if not argv or not argv[0]:
        raise Refusal("invalid", "the command is empty")
    if len(id) > 128 or len(tag) > 256:
        raise Refusal("invalid", "a command's id has at most 128 characters, and its tag 256")
    for name in env:
        if not name or "=" in name:
            raise Refusal("invalid", f"{name!r} cannot be the name of an environment variable")
    try:
        unusable = b"\0" in "".join([id, tag, *argv, *env, *env.values()]).encode()
    except UnicodeEncodeError:
        unusable = True
    if unusable:
        raise Refusal("invalid", "arguments and environment variables must be valid text, without NUL characters")


def _shortened(argv: list[str]) -> list[str]:
    """Few enough bytes, even as escaped JSON, that the list of all commands fits in one reply."""
    kept, room = [], _SHOWN_ARGUMENTS
    for argument in argv[:64]:
        cost = 1 if argument.isascii() and argument.isprintable() else 3
        kept.append(argument[: room // cost].encode()[:room].decode(errors="ignore"))
        room -= len(kept[-1]) * cost
        if room <= 2:
            break
    return kept
