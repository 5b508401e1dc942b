"""The calls of the code interpreter. A language's default context has the language's name as its id."""

import os
import threading
import time

from ..defaults import Defaults
from ..server import Call
from ..spawner import Spawner
from ..wire import Document, Refusal, Wire, shown
from .context import Context, Rehearsal
from .languages import LANGUAGES
from .run import Run

MOST_CONTEXTS = 16
MOST_RUNS = 32
PRELOAD = "/etc/code-interpreter/preload"
_LONGEST_REHEARSAL = 90.0


class Interpreter:
    def __init__(self, spawner: Spawner, defaults: Defaults) -> None:
        self._spawner, self._defaults = spawner, defaults
        self._lock = threading.Lock()
        self._contexts: dict[str, Context] = {}
        self._runs: dict[str, tuple[Run, Context]] = {}
        self.calls: dict[str, Call] = {
            "contexts": self.describe_all,
            "create_context": self.create,
            "restart_context": self.restart,
            "remove_context": self.remove,
            "start_code": self.start,
            "read_code": self.read,
            "stop_code": self.stop,
        }

    def warm_up(self) -> None:
        """Start Python's kernel if the image asks for that. In a clone, which has it already, run one line."""
        if not os.path.isfile(PRELOAD):
            return
        with open(PRELOAD, errors="replace") as file:
            modules = file.read(4096).split()
        with self._lock:
            rehearsal = Rehearsal([] if self._contexts else modules)
            self._find("python").submit(rehearsal)
        # If it takes longer, it goes on in each clone.
        deadline = time.monotonic() + _LONGEST_REHEARSAL
        while not rehearsal.end and time.monotonic() < deadline:
            rehearsal.read(0, 1.0)

    def _find(self, id: str) -> Context:
        if id in self._contexts:
            return self._contexts[id]
        if id in LANGUAGES:
            return self._open(id, id, None)
        raise Refusal("not_found", f'the sandbox has no context "{id[:100]}"')

    def _open(self, id: str, language: str, cwd: str | None) -> Context:
        context = self._contexts[id] = Context(id, language, cwd, self._spawner, self._defaults)
        return context

    def describe_all(self, _: Wire) -> Document:
        with self._lock:
            self._find("python")
            return {"contexts": [context.describe() for context in self._contexts.values()]}

    def create(self, _: Wire, id: str, language: str, cwd: str | None) -> Document:
        """Add a context. Its kernel starts, and a missing folder is made, at its first run."""
        folder = self._defaults.resolve(cwd or ".", self._defaults.account(None))
        if os.path.lexists(folder) and not os.path.isdir(folder):
            raise Refusal("invalid", f"the working directory {shown(folder)} is not a folder in the sandbox")
        with self._lock:
            if len(self._contexts.keys() - LANGUAGES.keys()) >= MOST_CONTEXTS:
                raise Refusal("too_many", f"the sandbox is at its limit of {MOST_CONTEXTS} contexts; remove one first")
            return self._open(id, language, folder).describe()

    def restart(self, _: Wire, id: str) -> Document:
        with self._lock:
            old = self._find(id)
            self._open(id, old.language, old.cwd)
            old.close("restarted")
        return {}

    def remove(self, _: Wire, id: str) -> Document:
        with self._lock:
            self._find(id).close("removed")
            del self._contexts[id]
        return {}

    def start(self, _: Wire, id: str, context: str, code: str, env: dict[str, str]) -> Document:
        with self._lock:
            self._runs = {id: one for id, one in self._runs.items() if not (one[0].end and one[0].is_unread())}
            if len(self._runs) >= MOST_RUNS:
                raise Refusal("too_many", f"the sandbox already has {MOST_RUNS} runs of code under way")
            run, found = self._runs[id] = Run(code, env), self._find(context)
            found.submit(run)
        return {}

    def read(self, wire: Wire, id: str, offset: int, patience: float) -> None:
        if not (found := self._runs.get(id)):
            raise Refusal("conflict", "the output was not read in time, so the code was interrupted")
        run, context = found
        if not run.has_room():
            run.read(offset, 0)
            context.wake()
        wire.send(*run.read(offset, patience))

    def stop(self, _: Wire, id: str, forget: bool) -> Document:
        """Interrupt a run unless it has ended. With `forget`, nobody will read the rest of it."""
        with self._lock:
            found = self._runs.pop(id, None) if forget else self._runs.get(id)
        if found and not found[0].end:
            run, context = found
            run.abandon() if forget else run.stop("interrupted")
            context.withdraw(run)
        return {}
