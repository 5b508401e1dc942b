"""Processes known by more than a pid, so that a launcher can find them again and never signals a stranger."""

import contextlib
import os
import select
import signal
import subprocess
import weakref
from collections.abc import Sequence
from pathlib import Path


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class Process:
    """Holds a pidfd, which is readable once the process has ended. `started` is in ticks since the host booted."""

    def __init__(self, pid: int, child: subprocess.Popen[bytes] | None = None) -> None:
        self.pid, self._child = pid, child
        self._descriptor = os.pidfd_open(pid)
        # Closed only with the last reference, since any thread may still signal it or wait for it.
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.started = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])

    @classmethod
    def spawn(
        cls, command: Sequence[str], folder: Path, output: int, inherit: Sequence[int] = (), stdin: int | None = None
    ) -> "Process":
        """Start a process in its own session with an empty environment, so that it outlives and cannot read ours."""
        child = subprocess.Popen(
            command,
            cwd=folder,
            env={},
            stdin=subprocess.DEVNULL if stdin is None else stdin,
            stdout=output,
            stderr=output,
            pass_fds=inherit,
            start_new_session=True,
        )
        try:
            return cls(child.pid, child)
        except OSError:
            child.kill()
            child.wait()
            raise

    @classmethod
    def find(cls, pid: int, started: int | None = None) -> "Process | None":
        """Return the living process with this pid, if it is the one that started then."""
        try:
            process = cls(pid)
        except OSError:
            return None
        return process if started in (None, process.started) and not process.wait(0) else None

    def fileno(self) -> int:
        return self._descriptor

    def signal(self, number: int = signal.SIGKILL) -> None:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._descriptor, number)

    def wait(self, timeout: float) -> bool:
        """Wait for the process, and return whether it has ended. A child of ours is reaped."""
        poller = select.poll()
        poller.register(self, select.POLLIN)
        if not poller.poll(timeout * 1000):
            return False
        if self._child:
            self._child.wait()
        return True


def strays(folder: Path) -> list[Process]:
    """Find unrecorded processes of the VM in `folder`: those that work in it and have its id as an argument."""
    found = []
    inside, marker = f"{folder.resolve()}/", folder.name.encode()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            # The pidfd comes first, so that what is read next cannot be about an earlier holder of the pid.
            process = Process(int(pid))
            if f"{os.readlink(f'/proc/{pid}/cwd')}/".startswith(inside) and marker in Path(
                f"/proc/{pid}/cmdline"
            ).read_bytes().split(b"\0"):
                found.append(process)
    return found
