"""What the launcher needs of a virtual machine monitor."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from appliance.environment import host_settings
from appliance.machines.cell import Cell
from appliance.machines.model import Shape

# A panic reboots, and a reboot ends the VM. `init_on_alloc` guards nothing here, where root in the guest is no prize.
KERNEL_ARGUMENTS = "quiet loglevel=3 panic=-1 pci=off nomodeset cryptomgr.notests init_on_alloc=0 audit=0"


@dataclass(frozen=True)
class DiskRate:
    """The limits on what each drive of a VM may read and write in a second. Zero means no limit."""

    bytes: int
    operations: int

    @classmethod
    def configured(cls) -> "DiskRate":
        mib = host_settings.DISK_MIB_PER_SECOND
        return cls(mib << 20, host_settings.DISK_OPERATIONS_PER_SECOND)


def same_series(version: str, other: str) -> bool:
    """Return whether two versions differ at most in their patch level."""
    return version.split(".")[:2] == other.split(".")[:2]


class Runtime(Protocol):
    """A running VM takes the host's connections at AGENT_SOCKET in its jail, and connects to EGRESS_SOCKET there.

    Processes go into `cell.processes` as they start. The VM is over when any of them ends.
    """

    name: str
    version: str
    handshake: bool  # Whether a connection to AGENT_SOCKET must begin with Firecracker's CONNECT line.
    processor: str  # What the guest has learnt of the CPU. A snapshot is good only where this is the same.

    def jail(self, folder: Path) -> Path:
        """Return where, below a VM's folder, its files must lie."""

    def version_running(self, cell: Cell) -> str:
        """Find the version that runs a VM whose record does not say. It may be from before an upgrade."""

    def boot(self, cell: Cell, shape: Shape, template: bool) -> None:
        """Start from KERNEL, INITRAMFS and the drives. With `template`, so that it can be saved as one."""

    def restore(self, cell: Cell, shape: Shape) -> None:
        """Start from the drives and what `save` wrote, which is shared and must not be changed."""

    def save(self, cell: Cell, shape: Shape, target: Path, template: bool) -> None:
        """Pause the VM, and write STATE and perhaps MEMORY into the folder `target`."""

    def resume(self, cell: Cell) -> None:
        """Let the VM run on, however far `save` had come."""
