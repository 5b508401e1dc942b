"""Keeps some memory, processes and CPU back from the workload, and gives each command a group to be killed by."""

import contextlib
import itertools
import os
from pathlib import Path

from . import linux

_TOP = Path("/sys/fs/cgroup")
_KEPT_BYTES = 32 << 20


class Cgroups:
    def __init__(self) -> None:
        if not (_TOP / "cgroup.controllers").exists():
            linux.mount("cgroup2", str(_TOP), "cgroup2", linux.MS_NOSUID_NODEV_NOEXEC, "favordynmods")
        (_TOP / "cgroup.subtree_control").write_text("+cpu +memory +pids")
        workload = _TOP / "workload"
        workload.mkdir(exist_ok=True)
        memory = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        available = int(memory["MemAvailable:"]) << 10
        (workload / "memory.max").write_text(str(max(available - _KEPT_BYTES, available // 2)))
        # Few enough that a fork bomb meets this limit before it has pushed every program out of memory.
        (workload / "pids.max").write_text(str(min(max(available >> 20, 128), 16384)))
        (workload / "cgroup.subtree_control").write_text("+memory")  # So that each command counts its own kills.
        self._folder = os.open(workload, os.O_DIRECTORY)
        self._numbers = itertools.count()
        self._spent: set[str] = set()

    def create(self) -> tuple[str, int]:
        """A new group's name, and a descriptor to which a process writes "0" to join it."""
        for name in list(self._spent):
            with contextlib.suppress(OSError):  # Busy while something that the command left behind still runs.
                os.rmdir(name, dir_fd=self._folder)
                self._spent.discard(name)
        name = f"command-{next(self._numbers)}"
        os.mkdir(name, dir_fd=self._folder)
        return name, os.open(f"{name}/cgroup.procs", os.O_WRONLY, dir_fd=self._folder)

    def kill(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            switch = os.open(f"{name}/cgroup.kill", os.O_WRONLY, dir_fd=self._folder)
            try:
                os.write(switch, b"1")
            finally:
                os.close(switch)

    def met_oom_kill(self, name: str) -> bool:
        """Whether the kernel has killed a process of the group for want of memory."""
        try:
            with open(os.open(f"{name}/memory.events", os.O_RDONLY, dir_fd=self._folder), "rb", buffering=0) as events:
                return b"oom_kill 0" not in events.read(4096).splitlines()
        except OSError:
            return False

    def release(self, name: str) -> None:
        self._spent.add(name)
