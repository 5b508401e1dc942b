"""One context: a kernel that is replaced when it dies, and the thread that gives it one run after another."""

import contextlib
import math
import os
import select
import threading
import time
from collections import deque

from ..defaults import Defaults
from ..files import make_folders
from ..spawner import Spawner
from ..wire import Document, Refusal, shown
from .kernel import CHANNEL, Kernel
from .languages import LANGUAGES
from .run import Run

GRACE_SECONDS = 15.0  # Code that goes on this long after its interrupt is killed with its kernel.


class Rehearsal(Run):
    def __init__(self, modules: list[str]) -> None:
        super().__init__("", {})
        self.modules = modules
        self.wanted = False

    def is_unread(self) -> bool:
        return False


class Context:
    """`cwd` is None for the sandbox's own working directory, which a snapshot does not know yet."""

    def __init__(self, id: str, language: str, cwd: str | None, spawner: Spawner, defaults: Defaults) -> None:
        self.id, self.language, self.cwd = id, language, cwd
        self._spawner, self._defaults = spawner, defaults
        self._kernel: Kernel | None = None
        self._lost_state = False
        self._queue: deque[Run] = deque()
        self._closed = ""
        self._lock = threading.Lock()
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        try:
            threading.Thread(target=self._serve, daemon=True).start()
        except RuntimeError:
            os.close(self._wakeup)
            raise Refusal("too_many", "the sandbox has no memory left for another context") from None

    def folder(self) -> str:
        return self._defaults.resolve(self.cwd or ".", self._defaults.account(None))

    def describe(self) -> Document:
        return {"id": self.id, "language": self.language, "cwd": shown(self.folder())}

    def submit(self, run: Run) -> None:
        self._queue.append(run)
        self.wake()

    def withdraw(self, run: Run) -> None:
        """Act on a run's `cause`. One that is still waiting ends at once."""
        try:
            self._queue.remove(run)
        except ValueError:
            self.wake()
        else:
            run.add([], {})

    def close(self, cause: str) -> None:
        self.wake(cause)

    def wake(self, closed: str = "") -> None:
        with self._lock:
            if not self._closed:
                self._closed = closed
                os.eventfd_write(self._wakeup, 1)

    def _serve(self) -> None:
        while not self._closed:
            if run := self._next():
                try:
                    self._carry_out(run)
                except (Refusal, OSError, MemoryError) as error:
                    self._drop_kernel()
                    why = Refusal.of(error) if isinstance(error, OSError) else error
                    run.add([], {"cause": "failed", "why": str(why)[:1000]})
            elif self._kernel:
                self._exchange(self._kernel, None)  # What is printed between runs is dropped, so that nothing blocks.
                if self._kernel.exit:
                    self._drop_kernel()
            else:
                poller = select.poll()
                poller.register(self._wakeup, select.POLLIN)
                poller.poll()
                os.eventfd_read(self._wakeup)
        self._drop_kernel()
        while run := self._next():
            run.add([], {"cause": self._closed})
        with self._lock:
            os.close(self._wakeup)

    def _next(self) -> Run | None:
        try:
            return self._queue.popleft()
        except IndexError:
            return None

    def _exchange(self, kernel: Kernel, seconds: float | None, reading: bool = True) -> list[tuple[bytes, bytes]]:
        pieces = kernel.exchange(self._wakeup, seconds, reading)
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._wakeup)
        return pieces

    def _drop_kernel(self) -> None:
        if kernel := self._kernel:
            self._kernel = None
            self._lost_state |= kernel.runs > 0
            kernel.close()

    def _carry_out(self, run: Run) -> None:
        if run.is_unread():
            run.abandon()
        if run.cause:
            return run.add([], {})
        account, folder = self._defaults.account(None), self.folder()
        env = self._defaults.environment(account, False, {})
        if self._kernel and not self._kernel.runs and not self._kernel.suits(account, env):
            self._drop_kernel()
        if not (self._kernel and self._kernel.runs):
            make_folders(folder, account)
        kernel = self._kernel = self._kernel or Kernel(self._spawner, LANGUAGES[self.language], account, env, folder)
        if isinstance(run, Rehearsal):
            kernel.rehearse(run.modules)
        else:
            kernel.execute(run.code, run.env, env, folder)
            run.count, run.lost_state, self._lost_state = kernel.runs, self._lost_state, False
        run.code = ""
        self._follow(run, kernel)

    def _follow(self, run: Run, kernel: Kernel) -> None:
        began, kill_at = False, math.inf
        while True:
            pieces = self._exchange(kernel, 1.0, run.has_room())
            if pieces and pieces[-1][0] == CHANNEL:
                began = True
                messages, finished, _ = pieces.pop()[1].partition(b"\0")
                pieces.append((CHANNEL, messages))
                if finished:
                    run.add(pieces, {})
                    return self._drop_kernel() if kernel.exit else None
            if kernel.exit or self._closed or time.monotonic() > kill_at:
                self._drop_kernel()
                self._lost_state = False  # This run's end says so.
                cause = self._closed or run.cause or ("died" if began else "no_kernel")
                return run.add(pieces, {"cause": cause, "killed": True, "exit": kernel.exit})
            if pieces:
                run.add(pieces)
            if run.wanted and run.is_unread():
                run.abandon()
            # A kernel that is still starting is left to finish that. Only one interrupt is sent, so `finally` can run.
            if run.cause and began and kill_at == math.inf:
                kernel.interrupt()
                kill_at = time.monotonic() + GRACE_SECONDS
