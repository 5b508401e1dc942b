"""Records changes in folders, with inotify, until the host asks for them."""

import contextlib
import os
import select
import stat
import struct
import threading
import time

from . import linux
from .defaults import Defaults
from .files import walk
from .wire import Document, Refusal, Wire, shown

MOST_WATCHERS = 120
_ABANDONED_AFTER = 600
_EVENT = struct.Struct("iIII")
_KINDS = {0x100: "create", 0x80: "create", 0x2: "write", 0x200: "remove", 0x40: "rename", 0x4: "chmod"}
_OVERFLOWED, _UNWATCHED, _IS_FOLDER = 0x4000, 0x8000, 0x40000000
_CREATED, _MOVED_AWAY = 0x100, 0x40
_MOST_CHANGES = 500
_MOST_PENDING = 16384


class _Watcher:
    def __init__(self, folder: str, recursive: bool) -> None:
        self.asked = time.monotonic()
        self._top, self._recursive = folder, recursive
        self._inotify = open(linux.inotify_init(), "rb", buffering=0)  # noqa: SIM115  Its thread closes it.
        self._changed = threading.Condition()
        self._lost = self.closed = False
        self._folders: dict[int, str] = {}
        self._pending: list[Document] = []
        self._add(folder)
        threading.Thread(target=self._keep_up, daemon=True).start()

    def _keep_up(self) -> None:
        """A new folder must be watched at once, and not when the host next asks, or what happens in it is missed."""
        poller = select.poll()
        poller.register(self._inotify, select.POLLIN)
        with self._inotify:
            while not self.closed:
                if poller.poll(1000):
                    self._collect()

    def _collect(self) -> None:
        with self._changed:
            if not self.closed and (events := self._inotify.read(1 << 16)):
                self._parse(events)
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self.closed = True

    def _add(self, folder: str) -> list[str]:
        """Watches a folder, and returns what is already below it."""
        self._folders[linux.inotify_add_watch(self._inotify.fileno(), folder, sum(_KINDS))] = folder
        below = []
        for entry in walk(folder) if self._recursive else ():
            below.append(entry.path)
            if entry.is_dir(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):
                    self._folders[linux.inotify_add_watch(self._inotify.fileno(), entry.path, sum(_KINDS))] = entry.path
        return below

    def changes(self, patience: float) -> list[Document]:
        self.asked = time.monotonic()
        self._collect()
        with self._changed:
            self._changed.wait_for(lambda: self._pending or self._lost, patience)
            if self._lost and not self._pending:
                self._lost = False
                raise Refusal("conflict", "the folder changed faster than its watcher was read; changes were lost")
            changes, self._pending = self._pending[:_MOST_CHANGES], self._pending[_MOST_CHANGES:]
        return changes

    def _parse(self, events: bytes) -> None:
        at = 0
        while at < len(events):
            watch, mask, _, length = _EVENT.unpack_from(events, at)
            at += _EVENT.size + length
            self._lost |= bool(mask & _OVERFLOWED)
            if mask & _UNWATCHED:
                self._folders.pop(watch, None)
            kind = _KINDS.get(mask & ~_IS_FOLDER)
            if not (kind and length and watch in self._folders):
                continue
            path = os.path.join(self._folders[watch], os.fsdecode(events[at - length : at].rstrip(b"\0")))
            self._note(path, kind)
            if mask & _IS_FOLDER and mask & _MOVED_AWAY:
                self._folders = {id: one for id, one in self._folders.items() if not f"{one}/".startswith(f"{path}/")}
            elif mask & _IS_FOLDER and kind == "create" and self._recursive:
                self._catch_up(path, bool(mask & _CREATED))

    def _catch_up(self, folder: str, is_new: bool) -> None:
        """What was made or written in a folder before it was watched raised no event."""
        with contextlib.suppress(OSError):
            for path in self._add(folder):
                self._note(path, "create")
                with contextlib.suppress(OSError):
                    if is_new and stat.S_ISREG((status := os.lstat(path)).st_mode) and status.st_size:
                        self._note(path, "write")

    def _note(self, path: str, kind: str) -> None:
        change = {"name": shown(path.removeprefix(self._top).lstrip("/"))[:4096], "kind": kind}
        self._lost |= len(self._pending) >= _MOST_PENDING
        if not self._lost and self._pending[-1:] != [change]:
            self._pending.append(change)


class Watchers:
    def __init__(self, defaults: Defaults) -> None:
        self._defaults = defaults
        self._watchers: dict[str, _Watcher] = {}

    def watch(self, _: Wire, path: str, recursive: bool, user: str | None) -> Document:
        folder = self._defaults.resolve(path, self._defaults.account(user))
        if not stat.S_ISDIR(os.stat(folder).st_mode):
            raise Refusal("invalid", f"{shown(folder)} is not a folder")
        if len(self._watchers) >= MOST_WATCHERS:
            for id, watcher in list(self._watchers.items()):
                if time.monotonic() - watcher.asked > _ABANDONED_AFTER:
                    self._watchers.pop(id, None)
                    watcher.close()
        if len(self._watchers) >= MOST_WATCHERS:
            raise Refusal("too_many", f"the sandbox already has {MOST_WATCHERS} watchers")
        id = os.urandom(10).hex()
        try:
            self._watchers[id] = _Watcher(folder, recursive)
        except RuntimeError:
            raise Refusal("too_many", "the sandbox has no memory left for another watcher") from None
        return {"id": id}

    def changes(self, _: Wire, id: str, patience: float) -> Document:
        if not (watcher := self._watchers.get(id)):
            raise Refusal("not_found", f"the sandbox has no watcher {id}")
        return {"changes": watcher.changes(patience)}

    def unwatch(self, _: Wire, id: str) -> Document:
        if not (watcher := self._watchers.pop(id, None)):
            raise Refusal("not_found", f"the sandbox has no watcher {id}")
        watcher.close()
        return {}
