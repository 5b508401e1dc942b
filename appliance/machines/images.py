"""The read-only files that VMs boot from: images by digest, and the kernel, initramfs and system drive."""

import contextlib
import hashlib
import os
import shutil
import stat
import tempfile
from pathlib import Path

from appliance import durable
from appliance.errors import Invalid, NotFound, Unavailable
from appliance.machines import files
from appliance.machines.model import check_digest

BOOT_FILES = ("kernel", "initramfs", "system.squashfs")


class Images:
    """VMs and snapshots hold hard links to these files, so that replacing or removing one disturbs neither."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def digests(self) -> list[str]:
        return sorted(f"sha256:{file.stem}" for file in self.folder.glob("*.squashfs"))

    def path(self, digest: str) -> Path:
        return self.folder / f"{check_digest(digest).removeprefix('sha256:')}.squashfs"

    def find(self, digest: str) -> Path:
        if not (path := self.path(digest)).exists():
            raise NotFound(f"the image {digest} is not installed on this host")
        return path

    def install(self, source: int) -> str:
        """Copy what the descriptor holds, since its sender could still change it."""
        status = os.fstat(source)
        if not stat.S_ISREG(status.st_mode) or os.pread(source, 4, 0) != b"hsqs":
            raise Invalid("an image must be a squashfs file")
        with tempfile.TemporaryDirectory(dir=self.folder, prefix=".partial-") as partial:
            copy = Path(partial) / "image"
            files.clone(source, copy, status.st_size)
            with open(copy, "rb") as file:
                digest = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
            copy.chmod(0o444)
            durable.sync(copy)
            copy.rename(self.path(digest))
        durable.sync(self.folder)
        return digest

    def remove(self, digest: str) -> None:
        self.path(digest).unlink(missing_ok=True)

    def guest(self) -> Path:
        """Return the folder of the current BOOT_FILES. Its name changes when any of them does."""
        try:
            return self.folder / os.readlink(self.folder / "guest")
        except FileNotFoundError:
            raise Unavailable("no guest kernel is installed in the data folder; run `fumehood init`") from None

    def add_built(self, file: Path, digest: str) -> None:
        """Add an image that came with the appliance."""
        with tempfile.TemporaryDirectory(dir=self.folder, prefix=".partial-") as partial:
            if not self.path(digest).exists():
                _adopt(file, Path(partial, "image"))
                Path(partial, "image").rename(self.path(digest))
        durable.sync(self.folder)

    def install_guest(self, source: Path, key: str, base: Path, base_digest: str) -> None:
        """Make the BOOT_FILES in `source` the current ones, and add the image `base`. Quick when nothing changed."""
        target = self.folder / f"guest-{key}"
        self.add_built(base, base_digest)
        with tempfile.TemporaryDirectory(dir=self.folder, prefix=".partial-") as name:
            partial = Path(name)
            if not target.exists():
                (partial / "files").mkdir()
                (partial / "files").chmod(0o755)
                for file in BOOT_FILES:
                    _adopt(source / file, partial / "files" / file)
                (partial / "files").rename(target)
            (partial / "link").symlink_to(target.name)
            (partial / "link").rename(self.folder / "guest")
        durable.sync(self.folder)
        for old in set(self.folder.glob("guest-*")) - {target}:
            shutil.rmtree(old)

    def sweep(self) -> None:
        """Remove what an interrupted installation left."""
        for partial in self.folder.glob(".partial-*"):
            shutil.rmtree(partial, ignore_errors=True)


def _adopt(source: Path, target: Path) -> None:
    """Hard-link the file if it is ours and read-only already, and otherwise copy it."""
    status = source.stat()
    if status.st_uid == os.geteuid() and stat.S_IMODE(status.st_mode) == 0o444:
        with contextlib.suppress(OSError):
            os.link(source.resolve(), target)
            return
    shutil.copyfile(source, target)
    target.chmod(0o444)
    durable.sync(target)
