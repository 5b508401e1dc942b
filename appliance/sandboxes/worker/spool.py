"""Copies a task's output from its guest into files. Their sizes are the offsets, so a new worker goes on from there."""

import threading

from appliance import durable
from appliance.machines.guest import Guest, Output
from appliance.sandboxes import host
from appliance.sandboxes.models import Sandbox
from appliance.sandboxes.outputs import STREAMS, size_of
from appliance.store import bells

COMMAND_ID = "task"


class Spool:
    def __init__(self, task: Sandbox) -> None:
        self.task = task
        self.truncated = False
        self._offsets = [size_of(task, stream) for stream in STREAMS]
        self._lock = threading.Lock()
        self.closed = False

    def pull(self, guest: Guest, wait: float) -> Output:
        output = guest.read(COMMAND_ID, self._offsets[0], self._offsets[1], wait)
        with self._lock:
            if self.closed:
                return output
            self.truncated |= output.truncated
            parts = ((output.stdout, output.stdout_offset), (output.stderr, output.stderr_offset))
            for index, (data, offset) in enumerate(parts):
                if data:
                    self._append(STREAMS[index], data)
                self._offsets[index] = offset
        if output.stdout or output.stderr:
            bells.ring(self.task.topic, "web")
        return output

    def _append(self, stream: str, data: bytes) -> None:
        host.require_room(len(data))
        self.task.folder.mkdir(exist_ok=True)
        with open(self.task.folder / stream, "ab", buffering=0) as file:
            start = file.tell()
            if file.write(data) != len(data):
                file.truncate(start)  # The same bytes will be asked for again.
                raise OSError(f"{file.name} could not be written whole")

    def close(self) -> None:
        """Nothing is written after this, and what was written survives a power cut."""
        with self._lock:
            self.closed = True
        written = [self.task.folder / stream for stream in STREAMS if size_of(self.task, stream)]
        for path in [*written, self.task.folder] if written else []:
            durable.sync(path)
