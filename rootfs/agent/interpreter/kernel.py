"""One kernel's process, and the three descriptors between it and the agent.

Beside standard output and error there is a channel, which carries one request at a time. The kernel answers with an
empty line once it can be interrupted, then a line of JSON for each result or error, and last a NUL. The agent passes
all of that on unread, so a large result costs it no memory.
"""

import contextlib
import os
import select
import signal
import socket

from ..accounts import Account
from ..command import Plumbing
from ..spawner import Spawner
from ..wire import Document
from .languages import Language

STDOUT, STDERR, CHANNEL = b"o", b"e", b"c"
_PIECE = 64 << 10  # What a pipe holds, so one read takes all that was written before a message.
# A kernel that was started ahead of time has acted on these variables already.
_READ_AT_START = ("PYTHON", "IPYTHON", "LD_", "MPL", "OMP_", "OPENBLAS_", "PATH", "HOME", "LANG", "LC_")


class Kernel:
    def __init__(self, spawner: Spawner, language: Language, account: Account, env: dict[str, str], cwd: str) -> None:
        self.runs = 0
        self.exit: Document | None = None
        self._language, self._account, self._env = language, account, env
        self._hostname = socket.gethostname()
        self._unsent = memoryview(b"")
        with contextlib.ExitStack() as undo:
            plumbing = Plumbing(account, False, None)
            undo.callback(plumbing.close)
            self._channel, theirs = socket.socketpair()
            undo.callback(self._channel.close)
            with theirs:
                self._child = spawner.take()
                self._child.execute(
                    [theirs.fileno(), *plumbing.theirs[1:]],
                    argv=language.argv,
                    env=env | {"FUMEHOOD_KERNEL": language.program},
                    cwd=cwd,
                    terminal=False,
                    uid=account.uid,
                    gid=account.gid,
                    groups=account.groups,
                )
            undo.pop_all()
        plumbing.close_theirs()
        self._plumbing = plumbing
        self._channel.setblocking(False)
        self._sources = {plumbing.outputs[0]: STDOUT, plumbing.outputs[1]: STDERR, self._channel.fileno(): CHANNEL}

    def suits(self, account: Account, env: dict[str, str]) -> bool:
        """Whether it is as it would be if it were started now."""
        return account == self._account and not any(name.startswith(_READ_AT_START) for name in self._changes(env))

    def _changes(self, env: dict[str, str]) -> dict[str, str | None]:
        return {name: env.get(name) for name in self._env.keys() | env.keys() if self._env.get(name) != env.get(name)}

    def rehearse(self, modules: list[str]) -> None:
        self._unsent = memoryview(self._language.encode({"preload": modules}))

    def execute(self, code: str, own_env: dict[str, str], env: dict[str, str], cwd: str) -> None:
        """Send code, with all that has changed since the last. A clone has a new name, and needs new randomness."""
        hostname = socket.gethostname()
        request = {
            "code": code,
            "env": own_env,
            "changed_env": self._changes(env),
            "reseed": hostname != self._hostname,
            "cwd": None if self.runs else cwd,
        }
        self._unsent = memoryview(self._language.encode(request))
        self._env, self._hostname = env, hostname
        self.runs += 1

    def exchange(self, wakeup: int, seconds: float | None, reading: bool = True) -> list[tuple[bytes, bytes]]:
        """Wait for something to happen, and return what the kernel wrote. `exit` is set once it has ended."""
        if self._unsent:
            try:
                self._unsent = self._unsent[self._channel.send(self._unsent, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                pass
            except OSError:
                self._unsent = memoryview(b"")
        poller = select.poll()
        for descriptor in (wakeup, self._child.fileno(), *(self._sources if reading else ())):
            poller.register(descriptor, select.POLLIN)
        if self._unsent:
            poller.register(self._channel, select.POLLOUT | (select.POLLIN if reading else 0))
        ready = dict(poller.poll(None if seconds is None else seconds * 1000))
        if self._child.fileno() in ready:
            self.exit = {"code": self._child.exit_code(), "out_of_memory": self._child.met_oom_kill()}
        elif not reading:
            return []
        # The channel is read first and returned last, so that no output comes after the message that followed it.
        pieces = [(kind, self._read(descriptor)) for descriptor, kind in reversed(list(self._sources.items()))]
        return [(kind, data) for kind, data in reversed(pieces) if data]

    def _read(self, descriptor: int) -> bytes:
        try:
            data = os.read(descriptor, _PIECE)
        except BlockingIOError:
            return b""
        except OSError:
            data = b""
        if not data:
            del self._sources[descriptor]
        return data

    def interrupt(self) -> None:
        self._child.signal(signal.SIGINT)

    def close(self) -> None:
        """Kill it, and all that it started."""
        self._child.signal(signal.SIGKILL)
        self._child.close()
        self._channel.close()
        self._plumbing.close()
