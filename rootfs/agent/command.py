"""One command: its streams, the thread that follows it, and how it ended."""

import contextlib
import fcntl
import math
import os
import select
import signal
import struct
import termios
import threading
import time

from .accounts import Account
from .spawner import Child
from .spool import BLOCK, Stream
from .wire import CHUNK, Document, Refusal

_STDIN_PATIENCE = 10.0


def set_size(terminal: int, columns: int, rows: int) -> None:
    if not (0 < columns < 65536 and 0 < rows < 65536):
        raise Refusal("invalid", "a terminal has 1 to 65535 columns and rows")
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))


class Plumbing:
    """The descriptors between the agent and a command: `theirs` become its 0, 1 and 2."""

    def __init__(self, account: Account, stdin: bool, terminal: list[int] | None) -> None:
        self.input: int | None = None
        self.outputs: list[int] = []
        self.theirs: list[int] = []
        try:
            if terminal:
                self._open_terminal(account, *terminal)
            else:
                self._open_pipes(account, stdin)
        except BaseException:
            self.close()
            raise
        for descriptor in self._ours():
            os.set_blocking(descriptor, False)

    def _open_terminal(self, account: Account, columns: int, rows: int) -> None:
        master, slave = os.openpty()
        self.outputs, self.theirs = [master], [slave] * 3
        self.input = os.dup(master)
        set_size(master, columns, rows)
        os.fchown(slave, account.uid, account.gid)

    def _open_pipes(self, account: Account, stdin: bool) -> None:
        reader, self.input = os.pipe() if stdin else (os.open("/dev/null", os.O_RDONLY), None)
        self.theirs.append(reader)
        for _ in range(2):
            reader, writer = os.pipe()
            self.outputs.append(reader)
            self.theirs.append(writer)
        for pipe in self._ours():
            os.fchown(pipe, account.uid, account.gid)  # Or the command could not open /dev/stdout.

    def _ours(self) -> list[int]:
        return self.outputs if self.input is None else [self.input, *self.outputs]

    def close_theirs(self) -> None:
        for descriptor in set(self.theirs):
            os.close(descriptor)
        self.theirs = []

    def close(self) -> None:
        self.close_theirs()
        for descriptor in self._ours():
            os.close(descriptor)


class Command:
    def __init__(self, facts: Document, child: Child, plumbing: Plumbing, streams: list[Stream], lock: threading.Lock):
        self.facts = facts
        self.streams = streams
        self.exit: Document | None = None
        self._child = child
        self._input = plumbing.input
        self._outputs = dict(zip(plumbing.outputs, streams, strict=False))
        self._changed = threading.Condition(lock)
        self._writing = threading.Lock()
        self._began = time.monotonic()

    def describe(self) -> Document:
        return {**self.facts, "exit": self.exit}

    def follow(self, timeout: float | None) -> None:
        """Spools the output until the command's own process ends, whoever else holds its pipes."""
        poller = select.poll()
        for descriptor in (self._child.fileno(), *self._outputs):
            poller.register(descriptor, select.POLLIN)
        deadline = math.inf if timeout is None else self._began + timeout
        timed_out = False
        while True:
            ready = dict(poller.poll(min(max(0, deadline - time.monotonic()), 3600) * 1000))
            if self._child.fileno() in ready:
                break
            for descriptor in ready:
                self._pump(descriptor)
                if descriptor not in self._outputs:
                    poller.unregister(descriptor)
            if time.monotonic() >= deadline:
                timed_out, deadline = True, math.inf
                self._child.signal(signal.SIGKILL)
        for descriptor in list(self._outputs):
            # No more than a pipe can hold, or a child that keeps writing would keep the command from ending.
            left = CHUNK
            while left > 0 and (count := self._pump(descriptor)):
                left -= count
        self._finish(timed_out)

    def _pump(self, descriptor: int) -> int:
        try:
            data = os.read(descriptor, BLOCK)
        except BlockingIOError:
            return 0
        except OSError:  # How a terminal says that nobody has it open.
            data = b""
        if not data:
            del self._outputs[descriptor]
            os.close(descriptor)
        elif self.exit is None and not self._outputs[descriptor].truncated:
            with self._changed:
                self._outputs[descriptor].append(data)
                self._changed.notify_all()
        return len(data)

    def _finish(self, timed_out: bool) -> None:
        ending = {"code": self._child.exit_code(), "timed_out": timed_out, "out_of_memory": self._child.met_oom_kill()}
        with self._changed:
            for stream in self.streams:
                stream.close()
            self.exit = ending | {"seconds": time.monotonic() - self._began}
            self._child.close()
            self._changed.notify_all()
        with self._writing:
            self._close_input()

    def linger(self) -> None:
        """Discards what the command's children still write, so that a server left in the background lives on."""
        while self._outputs:
            poller = select.poll()
            for descriptor in self._outputs:
                poller.register(descriptor, select.POLLIN)
            for descriptor, _ in poller.poll():
                self._pump(descriptor)

    def read(self, offsets: list[int], patience: float, lazy: bool) -> tuple[Document, bytes]:
        (out, err), (out_offset, err_offset) = self.streams, offsets
        enough = CHUNK // 2 if lazy else 1
        with self._changed:
            self._changed.wait_for(
                lambda: self.exit or max(out.size - out_offset, err.size - err_offset) >= enough, patience
            )
            truncated = out.truncated or err.truncated or out.lost(out_offset) or err.lost(err_offset)
            stdout, out_offset = out.read(out_offset, CHUNK // 2)
            stderr, err_offset = err.read(err_offset, CHUNK // 2)
            reply = {
                "stdout_size": len(stdout),
                "stdout_offset": out_offset,
                "stderr_offset": err_offset,
                "truncated": truncated,
                "exit": self.exit if out_offset >= out.size and err_offset >= err.size else None,
            }
        return reply, stdout + stderr

    def signal(self, number: int) -> bool:
        with self._changed:
            if self.exit is None:
                self._child.signal(number)
            return self.exit is None

    def resize(self, columns: int, rows: int) -> None:
        if not self.facts["terminal"]:
            raise Refusal("conflict", "the command has no terminal")
        with self._writing:
            set_size(self._open_input(), columns, rows)

    def write(self, data: bytes, close: bool) -> None:
        if close and self.facts["terminal"]:
            data, close = data + b"\x04", False
        if (taken := self.offer(data, _STDIN_PATIENCE)) < len(data):
            raise Refusal("conflict", f"the command is not reading its input; {taken} bytes fit")
        if close:
            with self._writing:
                self._close_input()

    def offer(self, data: bytes, patience: float) -> int:
        """Passes on what the command takes within `patience` seconds, and returns how much that was."""
        deadline = time.monotonic() + patience
        with self._writing:
            rest = memoryview(data)
            while rest:
                try:
                    rest = rest[os.write(self._open_input(), rest) :]
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        break
                    poller = select.poll()
                    poller.register(self._open_input(), select.POLLOUT)
                    poller.poll(100)
                except OSError:
                    raise Refusal("conflict", "the command has closed its input") from None
        return len(data) - len(rest)

    def _open_input(self) -> int:
        if self.exit is not None:
            raise Refusal("conflict", "the command has ended")
        if self._input is None:
            raise Refusal("conflict", "the command's stdin is closed: it was started without one, or has been ended")
        return self._input

    def _close_input(self) -> None:
        if self._input is not None:
            with contextlib.suppress(OSError):
                os.close(self._input)
            self._input = None
