"""Unpacks a tar into the workload, and packs the workload's root into one. Both stream."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import shutil
import stat
import tarfile
import zlib
from collections.abc import Iterator
from typing import Any

from .accounts import Account
from .additions import Additions
from .defaults import Defaults
from .files import make_folders, walk
from .wire import CHUNK, Document, Refusal, Upload, Wire, shown

# tarfile's own streaming would inflate a whole block at once, however large that turns out to be.
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}


class _Member(tarfile.TarInfo):
    """tarfile takes a damaged header after the first for the archive's end, and would drop the rest in silence."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_Member":
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(str(error)) from None


def unpack(defaults: Defaults, wire: Wire, path: str, user: str | None) -> Document:
    account = defaults.account(user)
    folder = defaults.resolve(path, account)
    make_folders(folder, account)
    upload = Upload(wire)
    source: Any = io.BufferedReader(upload, CHUNK // 4)
    for magic, decompressor in _DECOMPRESSORS.items():
        if source.peek(8).startswith(magic):
            source = decompressor(source)
            break
    count = 0
    try:
        with tarfile.open(fileobj=source, mode="r|", tarinfo=_Member, bufsize=CHUNK // 16) as archive:
            while member := archive.next():
                _extract(archive, member, folder, account)
                archive.members.clear()  # type: ignore[attr-defined]
                count += 1
        while source.read(CHUNK // 4):  # A compressed stream's checksum comes last.
            pass
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise Refusal("invalid", f"the upload is not a whole tar archive: {error}") from None
    while upload.piece():
        pass
    return {"members": count}


def _place(folder: str, name: str) -> str:
    if ".." in name.split("/") or "\0" in name:
        raise Refusal("invalid", f"the archive's member {shown(name)!r} would land outside its folder")
    return os.path.normpath(os.path.join(folder, name.lstrip("/")))


def _extract(archive: tarfile.TarFile, member: tarfile.TarInfo, folder: str, account: Account) -> None:
    path = _place(folder, member.name)
    if member.isdir():
        if not os.path.isdir(path):
            make_folders(path, account)
            os.chmod(path, member.mode & 0o777 | 0o700)
        return
    if member.isdev():
        return
    make_folders(os.path.dirname(path), account)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    if member.issym():
        os.symlink(member.linkname, path)
    elif member.islnk():
        os.link(_place(folder, member.linkname), path, follow_symlinks=False)
    else:
        with open(path, "xb") as file:
            shutil.copyfileobj(archive.extractfile(member) or io.BytesIO(), file, CHUNK // 4)
        os.chmod(path, member.mode & 0o777)
        with contextlib.suppress(OverflowError, ValueError):
            os.utime(path, (member.mtime, member.mtime))
    os.lchown(path, account.uid, account.gid)


def export_root(additions: Additions, wire: Wire) -> Document:
    wire.send({"size": 0})
    linked: dict[tuple[int, int], str] = {}
    pending = bytearray()
    for entry in walk("/"):
        for piece in _packed(entry.path, additions, linked):
            pending += piece
            while len(pending) >= CHUNK // 4:
                wire.send(None, bytes(pending[:CHUNK]))
                del pending[:CHUNK]
    wire.send(None, bytes(pending) + bytes(2 * tarfile.BLOCKSIZE))
    return {}


def _packed(path: str, additions: Additions, linked: dict[tuple[int, int], str]) -> Iterator[bytes]:
    """One member: its header and its content. Sockets, devices and what has just gone give nothing."""
    with contextlib.ExitStack() as stack:
        try:
            status = os.lstat(path)
            if stat.S_IFMT(status.st_mode) not in _TYPES or additions.made(path):
                return
            member = _header(path, status)
            content: Any = None
            if member.isreg():
                former = additions.former(path)
                if isinstance(former, str):
                    member.type, member.linkname = tarfile.SYMTYPE, former
                elif former is not None:
                    content, member.size = io.BytesIO(former), len(former)
                elif status.st_nlink > 1 and linked.setdefault((status.st_dev, status.st_ino), path) != path:
                    member.type, member.linkname = tarfile.LNKTYPE, linked[status.st_dev, status.st_ino][1:]
                else:
                    content, member.size = stack.enter_context(open(path, "rb")), status.st_size
        except FileNotFoundError:
            return
        yield member.tobuf(tarfile.PAX_FORMAT)
        for at in range(0, member.size, CHUNK // 4):
            count = min(CHUNK // 4, member.size - at)
            yield content.read(count).ljust(count, b"\0")  # The file may have shrunk since its header was sent.
        yield bytes(-member.size % tarfile.BLOCKSIZE)


def _header(path: str, status: os.stat_result) -> tarfile.TarInfo:
    member = tarfile.TarInfo(path[1:])
    member.type = _TYPES[stat.S_IFMT(status.st_mode)]
    member.mode, member.uid, member.gid = stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid
    member.mtime = int(status.st_mtime)
    if member.issym():
        member.linkname = os.readlink(path)
    elif member.isreg() and status.st_mode & 0o111:
        with contextlib.suppress(OSError):
            capabilities = os.getxattr(path, "security.capability")
            member.pax_headers = {"SCHILY.xattr.security.capability": os.fsdecode(capabilities)}
    return member
