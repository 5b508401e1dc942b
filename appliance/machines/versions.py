"""Keeps earlier versions of Firecracker for as long as a VM or a snapshot needs one, since no other can restore it."""

import filecmp
import logging
import os
import shutil
import tempfile
from pathlib import Path

from appliance import durable
from appliance.environment import host_settings
from appliance.errors import Unavailable
from appliance.machines.firecracker import PROGRAMS, Firecracker
from appliance.machines.runtime import Runtime, same_series

log = logging.getLogger(__name__)


class Versions:
    """`folder` has a copy of both programs for each version, the current one too: an upgrade may remove its source."""

    def __init__(self, folder: Path, current: Runtime) -> None:
        self._folder, self._current = folder, current
        self._earlier: dict[str, Firecracker] = {}

    def gather(self, needed: set[str]) -> None:
        """Copy the current version, and each needed one that lies in a folder of FUMEHOOD_OLD_FIRECRACKER."""
        if not isinstance(self._current, Firecracker):
            return
        self._keep(self._current)
        wanted = needed - {self._current.version}
        offered = [Path(name) for name in host_settings.OLD_FIRECRACKER.split(os.pathsep) if name]
        for source in [*self._folder.glob("[0-9]*"), *offered]:
            if wanted and (found := _open(source)) and found.version in wanted:
                self._earlier[found.version] = self._keep(found)
                wanted.remove(found.version)
        for version in wanted:
            log.warning("a sandbox needs Firecracker %s; name its folder in FUMEHOOD_OLD_FIRECRACKER", version)

    def for_snapshot(self, version: str) -> Runtime:
        """Return the runtime to try on a snapshot that `version` made. A patch release takes over where it can."""
        earlier, current = self._earlier.get(version), self._current
        if earlier is None or not isinstance(current, Firecracker):
            return current
        takes_over = same_series(version, current.version) and earlier.snapshot_format == current.snapshot_format
        return current if takes_over else earlier

    def release(self, needed: set[str]) -> None:
        """Remove every version but the current one and those that are needed."""
        if isinstance(self._current, Firecracker):
            for folder in list(self._folder.glob("*")):
                if folder.name not in {*needed, self._current.version}:
                    self._earlier.pop(folder.name, None)
                    shutil.rmtree(folder, ignore_errors=True)

    def _keep(self, runtime: Firecracker) -> Firecracker:
        """Return the same version, run from the copy. If there is no room for one, VMs must still start."""
        target = self._folder / runtime.version
        try:
            target.mkdir(mode=0o700, parents=True, exist_ok=True)
            for name in PROGRAMS:
                if not (target / name).exists() or not filecmp.cmp(runtime.folder / name, target / name, shallow=False):
                    with tempfile.TemporaryDirectory(dir=self._folder, prefix=".") as holder:
                        draft = Path(shutil.copy(runtime.folder / name, holder))
                        durable.sync(draft)
                        durable.publish(draft, target / name)
            durable.sync(self._folder)
        except OSError as error:
            log.error("Firecracker %s could not be copied to %s: %s", runtime.version, target, error)
            return runtime
        return Firecracker(target)


def _open(folder: Path) -> Firecracker | None:
    try:
        return Firecracker(folder.absolute())
    except Unavailable as error:
        log.warning("%s holds no usable Firecracker: %s", folder, error)
        return None
