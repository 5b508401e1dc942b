"""The cgroups that the jailer makes, one for each VM."""

import select
import time
from pathlib import Path

from appliance.errors import Unavailable

ROOT = Path("/sys/fs/cgroup")
PARENT = "fumehood"
CONTROLLERS = ("cpu", "memory", "pids")


def missing_controllers() -> list[str]:
    try:
        present = (ROOT / "cgroup.controllers").read_text().split()
    except OSError:
        present = []
    return [name for name in CONTROLLERS if name not in present]


def can_swap() -> bool:
    """Return whether the kernel can swap. One that was built without swap has no `memory.swap.max` either."""
    return Path("/proc/swaps").exists()


def members(vm_id: str) -> list[int]:
    try:
        return [int(pid) for pid in (ROOT / PARENT / vm_id / "cgroup.procs").read_text().split()]
    except FileNotFoundError:
        return []


def remove(vm_id: str, timeout: float) -> None:
    """Kill all that is in the VM's cgroup, if it has one, and remove it."""
    folder = ROOT / PARENT / vm_id
    if not folder.exists():
        return
    give_up = time.monotonic() + timeout
    (folder / "cgroup.kill").write_text("1")
    with open(folder / "cgroup.events", "rb", buffering=0) as events:
        poller = select.poll()
        poller.register(events, select.POLLPRI)
        while b"populated 1" in events.read():
            if not poller.poll(max(0.0, give_up - time.monotonic()) * 1000):
                raise Unavailable(f"the cgroup of VM {vm_id} is not empty {timeout:g} s after it was killed")
            events.seek(0)
    folder.rmdir()
