"""Merges layers into one tree with umoci, and gives that tree as a tar with its true owners and modes.

An unprivileged user cannot give files away, and no setuid program or device of a stranger's should ever lie on the
host. So umoci gets disarmed layers, in which every entry is plain and private, and its time is its number in a table
of what it really was. A folder's time changes with its content, so its number is on a marker file beside it.
"""

import hashlib
import json
import os
import posixpath
import secrets
import stat
import subprocess
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from appliance.errors import Invalid, TooLarge
from appliance.images.oci_archive import ARCHITECTURE, StrictMember

MOST_ENTRIES = 1_000_000
PIECE = 1 << 20
_CAPABILITY = "SCHILY.xattr.security.capability"
_WHITEOUT = ".wh."
_MEDIA = "application/vnd.oci.image"


class Original(NamedTuple):
    type: bytes
    mode: int
    uid: int
    gid: int
    mtime: int
    capability: str = ""


_IMPLIED_FOLDER = Original(tarfile.DIRTYPE, 0o755, 0, 0, 0)


def too_large(limit: int) -> TooLarge:
    return TooLarge(f"the image unpacks to more than the limit of {limit >> 20} MiB (FUMEHOOD_MAX_IMAGE_MIB)")


class Metered:
    """Reads a stream of bounded length, and hashes it."""

    def __init__(self, source: IO[bytes], limit: int) -> None:
        self.source, self.limit, self.hash = source, limit, hashlib.sha256()
        self.left = limit + MOST_ENTRIES * 2 * tarfile.BLOCKSIZE  # A tar has headers and padding too.
        self.padding = bytes(3 * tarfile.BLOCKSIZE)  # Some tools leave out a layer's last zeros.

    def read(self, size: int) -> bytes:
        data = self.source.read(size)
        self.hash.update(data)
        self.left -= len(data)
        if self.left < 0:
            raise too_large(self.limit)
        if not data:
            data, self.padding = self.padding, b""
        return data


class Stack:
    """Works in the current folder."""

    def __init__(self, limit: int) -> None:
        self.limit = self.room = limit
        self.originals: list[Original] = []
        self.layers: list[dict[str, Any]] = []
        self.marker = f".{secrets.token_hex(8)}-"
        self.blobs = Path("layout/blobs/sha256")
        self.blobs.mkdir(parents=True)

    def add(self, layer: IO[bytes]) -> str:
        """Put an uncompressed layer on top, and return its digest."""
        source: Any = Metered(layer, self.limit)
        with tarfile.open(fileobj=source, mode="r|", tarinfo=StrictMember, bufsize=1 << 16) as tar:
            self.layers.append(self._store("layer.v1.tar", self._disarmed(tar)))
        while source.read(PIECE):
            pass
        return f"sha256:{source.hash.hexdigest()}"

    def merge(self, umoci: str) -> None:
        rootfs = {"type": "layers", "diff_ids": [layer["digest"] for layer in self.layers]}
        config = self._store_json("config.v1+json", {"architecture": ARCHITECTURE, "os": "linux", "rootfs": rootfs})
        manifest = self._store_json("manifest.v1+json", {"schemaVersion": 2, "config": config, "layers": self.layers})
        manifest["annotations"] = {"org.opencontainers.image.ref.name": "image"}
        Path("layout/index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [manifest]}))
        Path("layout/oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
        command = [umoci, "raw", "unpack", "--rootless", "--image", "layout:image", "root"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if done.returncode:
            said = " ".join(done.stderr.decode(errors="replace").split())[-300:]
            raise Invalid(f"the image's layers do not fit together: {said}")
        for blob in self.blobs.iterdir():
            blob.unlink()

    def tar(self) -> Iterator[bytes]:
        """The merged tree. Devices are left out: the guest has its own."""
        first_names: dict[int, str] = {}
        folders = [""]
        while folders:
            folder = folders.pop()
            for name in sorted(os.listdir(f"root/{folder}")):
                path = posixpath.join(folder, name)
                if not name.startswith(self.marker):
                    status = os.lstat(f"root/{path}")
                    yield from self._restored(path, status, first_names)
                    if stat.S_ISDIR(status.st_mode):
                        folders.append(path)
        yield bytes(2 * tarfile.BLOCKSIZE)

    def _disarmed(self, tar: tarfile.TarFile) -> Iterator[bytes]:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]
            if not (path := _inside(member.name)):
                continue
            number = self._remember(member)
            folder, name = posixpath.split(path)
            if name.startswith(_WHITEOUT):
                yield _plain(path, tarfile.REGTYPE, number)
                if not name.startswith(_WHITEOUT * 2):
                    yield _plain(posixpath.join(folder, _WHITEOUT + self._marker(name[4:])), tarfile.REGTYPE, number)
            elif member.isdir():
                yield _plain(path, tarfile.DIRTYPE, number)
                yield _plain(posixpath.join(folder, self._marker(name)), tarfile.REGTYPE, number)
            elif member.issym():
                yield _plain(path, tarfile.SYMTYPE, number, target=member.linkname)
            elif member.islnk():
                yield _plain(path, tarfile.LNKTYPE, number, target=_inside(member.linkname))
            else:  # A device or a pipe is an empty file for now, since it may hide something in a lower layer.
                size = member.size if member.isreg() else 0
                yield _plain(path, tarfile.REGTYPE, number, size)
                if size and (content := tar.extractfile(member)):
                    yield from _content(content, size)
        yield bytes(2 * tarfile.BLOCKSIZE)

    def _remember(self, member: tarfile.TarInfo) -> int:
        if member.size < 0 or not (0 <= member.uid < 2**32 - 1 and 0 <= member.gid < 2**32 - 1):
            raise Invalid(f"the image's {member.name[:200]!r} has a size or an owner that no file can have")
        self.room -= member.size
        if self.room < 0:
            raise too_large(self.limit)
        if len(self.originals) == MOST_ENTRIES:
            raise TooLarge(f"the image's layers have more than the limit of {MOST_ENTRIES:,} files")
        type = tarfile.REGTYPE if member.isreg() else member.type
        mtime = int(min(max(member.mtime, 0), 2**32 - 1))
        capability = member.pax_headers.get(_CAPABILITY, "")[:64]
        self.originals.append(Original(type, member.mode & 0o7777, member.uid, member.gid, mtime, capability))
        return len(self.originals)

    def _restored(self, path: str, status: os.stat_result, first_names: dict[int, str]) -> Iterator[bytes]:
        if stat.S_ISDIR(status.st_mode):
            folder, name = posixpath.split(path)
            try:
                original = self.originals[int(os.lstat(f"root/{folder}/{self._marker(name)}").st_mtime) - 1]
            except FileNotFoundError:
                original = _IMPLIED_FOLDER
        else:
            original = self.originals[int(status.st_mtime) - 1]
        member = tarfile.TarInfo(path)
        member.type, member.mode, member.uid, member.gid, member.mtime, capability = original
        if member.issym():
            member.linkname = os.readlink(f"root/{path}")
        elif member.isreg() and status.st_nlink > 1 and first_names.setdefault(status.st_ino, path) != path:
            member.type, member.linkname = tarfile.LNKTYPE, first_names[status.st_ino]
        elif member.isreg():
            member.size, member.pax_headers = status.st_size, {_CAPABILITY: capability} if capability else {}
        elif not (member.isdir() or member.isfifo()):
            return
        yield member.tobuf(tarfile.PAX_FORMAT if member.pax_headers else tarfile.GNU_FORMAT)
        if member.size:
            with open(os.open(f"root/{path}", os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
                yield from _content(file, member.size)

    def _marker(self, name: str) -> str:
        return self.marker + hashlib.sha256(os.fsencode(name)).hexdigest()

    def _store_json(self, kind: str, document: dict[str, Any]) -> dict[str, Any]:
        return self._store(kind, iter([json.dumps(document).encode()]))

    def _store(self, kind: str, pieces: Iterator[bytes]) -> dict[str, Any]:
        draft, digest = self.blobs / "draft", hashlib.sha256()
        with draft.open("wb") as file:
            for piece in pieces:
                digest.update(piece)
                file.write(piece)
            size = file.tell()
        draft.replace(self.blobs / digest.hexdigest())
        return {"mediaType": f"{_MEDIA}.{kind}", "digest": f"sha256:{digest.hexdigest()}", "size": size}


def _inside(name: str) -> str:
    """A member's path from the image's root, or nothing for the root itself."""
    steps = [step for step in name.split("/") if step not in ("", ".")]
    if ".." in steps or "\0" in name or (steps and steps[-1] in (_WHITEOUT, f"{_WHITEOUT}.", f"{_WHITEOUT}..")):
        raise Invalid(f"the image's {name[:200]!r} leads outside the image")
    return "/".join(steps)


def _plain(path: str, type: bytes, number: int, size: int = 0, target: str = "") -> bytes:
    member = tarfile.TarInfo(path)
    member.type, member.mtime, member.size, member.linkname = type, number, size, target
    member.mode = 0o700 if type == tarfile.DIRTYPE else 0o600
    return member.tobuf(tarfile.GNU_FORMAT)


def _content(file: IO[bytes], size: int) -> Iterator[bytes]:
    for start in range(0, size, PIECE):
        yield file.read(min(PIECE, size - start))
    yield bytes(-size % tarfile.BLOCKSIZE)
