"""The disk space that saving and restoring a VM take, which is checked before either begins."""

import contextlib
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

from appliance.environment import host_settings
from appliance.errors import Unavailable
from appliance.machines.model import Shape

MIB = 1 << 20
LARGEST_STATE = 16 * MIB


def to_save(shape: Shape) -> int:
    """Return the most bytes that saving a VM's memory and state takes on disk, without its scratch disk.

    The runtime writes them into the VM's jail, and the launcher copies them out, so for a moment they exist twice.
    """
    return 2 * (shape.memory_mib * MIB + LARGEST_STATE)


class Room:
    """The free space of a folder's disk, less the audit trail's reserve and what work under way may yet write."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._reserve = folder, host_settings.RESERVE_MIB * MIB
        self._claimed = 0
        self._released = threading.Condition()

    @contextlib.contextmanager
    def claim(self, needed: int) -> Iterator[None]:
        """Hold `needed` bytes for the block. It waits for other claims to end if only they are in its way."""
        with self._released:
            while (free := shutil.disk_usage(self._folder).free) - self._claimed - needed < self._reserve:
                if not self._claimed:
                    raise Unavailable(
                        f"the appliance's data disk is full: this needs up to {-(-needed // MIB)} MiB, "
                        f"{free // MIB} MiB are free, and it keeps {self._reserve // MIB} MiB in reserve"
                    )
                self._released.wait()
            self._claimed += needed
        try:
            yield
        finally:
            with self._released:
                self._claimed -= needed
                self._released.notify_all()
