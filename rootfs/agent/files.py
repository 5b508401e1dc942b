"""Reads, writes, lists, moves and removes the workload's files."""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterator

from .accounts import Account, Names
from .defaults import Defaults
from .wire import CHUNK, Document, Refusal, Upload, Wire, shown

_LATEST_TIME = 4e9
_LONGEST_PATH = 4096


def make_folders(path: str, account: Account) -> None:
    """Like `mkdir -p`, with what is made belonging to the account."""
    missing = []
    while not os.path.lexists(path):
        missing.append(path)
        path = os.path.dirname(path)
    if not os.path.isdir(path):
        raise Refusal("invalid", f"{shown(path)} is not a folder")
    for folder in reversed(missing):
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder)
            os.chown(folder, account.uid, account.gid)


def describe(path: str, names: Names) -> Document:
    status = os.lstat(path)
    target = ""
    if stat.S_ISLNK(status.st_mode):
        target = os.readlink(path)
        with contextlib.suppress(OSError):
            status = os.stat(path)
    if len(shown(path)) > _LONGEST_PATH:
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
    return {
        "path": shown(path),
        "kind": "file" if stat.S_ISREG(status.st_mode) else "directory" if stat.S_ISDIR(status.st_mode) else "other",
        "size": status.st_size,
        "mode": stat.S_IMODE(status.st_mode),
        "owner": names.users.get(status.st_uid, str(status.st_uid)),
        "group": names.groups.get(status.st_gid, str(status.st_gid)),
        "modified": min(max(status.st_mtime, 0), _LATEST_TIME),
        "link_target": shown(target)[:_LONGEST_PATH],
        "leads_to": shown(os.path.realpath(path))[:_LONGEST_PATH] if target else "",
    }


def children(folder: str) -> list[os.DirEntry[str]]:
    """A folder's entries by name; none if it has gone or is no folder."""
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError:
        return []


def walk(folder: str, depth: int = _LONGEST_PATH) -> Iterator[os.DirEntry[str]]:
    """All below a folder, parents first. It follows no link and enters no other file system."""
    device = os.stat(folder).st_dev
    pending = [(entry, 1) for entry in reversed(children(folder))]
    while pending:
        entry, level = pending.pop()
        yield entry
        with contextlib.suppress(OSError):
            if level < depth and entry.is_dir(follow_symlinks=False) and entry.stat().st_dev == device:
                pending += [(child, level + 1) for child in reversed(children(entry.path))]


def open_regular(path: str, flags: int) -> int:
    """Never opens a pipe or a device, where the agent would wait for ever."""
    mode = os.stat(path).st_mode
    if not stat.S_ISREG(mode):
        raise Refusal("invalid", f"{shown(path)} is {'a folder' if stat.S_ISDIR(mode) else 'not a regular file'}")
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY)


class Files:
    def __init__(self, defaults: Defaults) -> None:
        self._defaults = defaults

    def _resolve(self, path: str, user: str | None) -> str:
        return self._defaults.resolve(path, self._defaults.account(user))

    def get(self, wire: Wire, path: str, user: str | None) -> Document:
        with open(open_regular(self._resolve(path, user), os.O_RDONLY), "rb", buffering=0) as source:
            wire.send({"size": os.fstat(source.fileno()).st_size})
            while piece := source.read(CHUNK // 4):
                wire.send(None, piece)
        return {}

    def put(self, wire: Wire, path: str, user: str | None, mode: int | None) -> Document:
        account = self._defaults.account(user)
        path = self._defaults.resolve(path, account)
        make_folders(os.path.dirname(path), account)
        target = os.path.realpath(path)
        upload = Upload(wire)
        head = [upload.piece(), upload.piece()]
        if not os.path.exists(target):
            _create(target, head, upload, account.uid, account.gid, 0o644)
        elif not head[1]:
            _overwrite(target, head[0])
        else:
            _replace(target, head, upload)
        if mode is not None:
            os.chmod(target, mode & 0o7777)
        return describe(path, Names())

    def stat(self, _: Wire, path: str, user: str | None) -> Document:
        return describe(self._resolve(path, user), Names())

    def listdir(self, _: Wire, path: str, depth: int, user: str | None, most: int) -> Document:
        folder = self._resolve(path, user)
        if not stat.S_ISDIR(os.stat(folder).st_mode):
            raise Refusal("invalid", f"{shown(folder)} is not a folder")
        names = Names()
        entries: list[Document] = []
        for entry in walk(folder, depth):
            if len(entries) == most:
                raise Refusal("invalid", f"{shown(folder)} has more than {most:,} entries; list a part of it")
            with contextlib.suppress(OSError):
                entries.append(describe(entry.path, names))
        return {"entries": entries}

    def mkdir(self, _: Wire, path: str, user: str | None) -> Document:
        account = self._defaults.account(user)
        path = self._defaults.resolve(path, account)
        if os.path.isdir(path):
            raise Refusal("conflict", f"the folder {shown(path)} already exists")
        if os.path.lexists(path):
            raise Refusal("invalid", f"{shown(path)} exists, and is not a folder")
        make_folders(path, account)
        return describe(path, Names())

    def move(self, _: Wire, source: str, destination: str, user: str | None) -> Document:
        account = self._defaults.account(user)
        source, destination = self._defaults.resolve(source, account), self._defaults.resolve(destination, account)
        os.lstat(source)
        make_folders(os.path.dirname(destination), account)
        try:
            os.rename(source, destination)
        except OSError as error:
            # The overlay cannot rename a folder of the image, any more than one can be renamed to another disk.
            if error.errno != errno.EXDEV or os.path.isdir(destination) or _is_mount(source):
                raise OSError(error.errno, error.strerror, destination) from None
            _move_by_copying(source, destination)
        return describe(destination, Names())

    def remove(self, _: Wire, path: str, user: str | None) -> Document:
        path = self._resolve(path, user)
        if _is_mount(path):
            raise Refusal("invalid", f"{shown(path)} is a mount point, and cannot be removed")
        if stat.S_ISDIR(os.lstat(path).st_mode):
            shutil.rmtree(path)
        else:
            os.unlink(path)
        return {}


def _is_mount(path: str) -> bool:
    """On an overlay only folders have its device number, so `ismount` alone would say yes to every file."""
    return os.path.isdir(path) and os.path.ismount(path)


def _create(path: str, head: list[bytes], upload: Upload, uid: int, gid: int, mode: int) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "wb") as file:
            os.fchown(descriptor, uid, gid)
            os.fchmod(descriptor, mode)
            file.writelines(head)
            file.writelines(iter(upload.piece, b""))
    except BaseException:
        os.unlink(path)
        raise


def _overwrite(path: str, content: bytes) -> None:
    """In place, which links and watchers expect, but only once all of it is here and known to fit."""
    with open(open_regular(path, os.O_WRONLY), "wb") as file:
        size = os.fstat(file.fileno()).st_size
        try:
            os.posix_fallocate(file.fileno(), 0, len(content))
        except OSError as error:
            if error.errno == errno.ENOSPC:
                file.truncate(size)
                raise
        file.write(content)
        file.truncate()


def _replace(path: str, head: list[bytes], upload: Upload) -> None:
    os.close(open_regular(path, os.O_RDONLY))
    old = os.stat(path)
    draft = os.path.join(os.path.dirname(path), f".upload-{os.urandom(8).hex()}")
    _create(draft, head, upload, old.st_uid, old.st_gid, stat.S_IMODE(old.st_mode))
    os.rename(draft, path)


def _move_by_copying(source: str, destination: str) -> None:
    below = [entry.path for entry in walk(source)] if stat.S_ISDIR(os.lstat(source).st_mode) else []
    owners = {path.removeprefix(source): os.lstat(path) for path in [source, *below]}
    shutil.move(source, destination)
    for tail, status in owners.items():
        os.lchown(destination + tail, status.st_uid, status.st_gid)
