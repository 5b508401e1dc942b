"""Records changes in folders, with inotify. The kernel queues them until the host asks."""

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
_MOST_CHANGES = 500


class _Watcher:
    def __init__(self, folder: str, recursive: bool) -> None:
        self.asked = time.monotonic()
        self._top, self._recursive = folder, recursive
        self._inotify = open(linux.inotify_init(), "rb", buffering=0)  # noqa: SIM115  Closed with its last reader.
        self._lock = threading.Lock()
        self._folders: dict[int, str] = {}
        self._pending: list[Document] = []
        self._add(folder)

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
        if not self._pending:
            poller = select.poll()
            poller.register(self._inotify, select.POLLIN)
            poller.poll(patience * 1000)
        with self._lock:
            while len(self._pending) < _MOST_CHANGES and (events := self._inotify.read(1 << 14)):
                self._parse(events)
            changes, self._pending = self._pending[:_MOST_CHANGES], self._pending[_MOST_CHANGES:]
        return changes

    def _parse(self, events: bytes) -> None:
        at = 0
        while at < len(events):
            watch, mask, _, length = _EVENT.unpack_from(events, at)
            at += _EVENT.size + length
            if mask & _OVERFLOWED:
                raise Refusal("conflict", "the folder changed faster than its watcher was read; changes were lost")
            if mask & _UNWATCHED:
                self._folders.pop(watch, None)
            kind = _KINDS.get(mask & ~_IS_FOLDER)
            if not (kind and length and watch in self._folders):
                continue
            paths = [os.path.join(self._folders[watch], os.fsdecode(events[at - length : at].rstrip(b"\0")))]
            if kind == "create" and mask & _IS_FOLDER and self._recursive:
                with contextlib.suppress(OSError):
                    paths += self._add(paths[0])  # What was made in it before we looked raised no event.
            self._pending += [{"name": shown(os.path.relpath(path, self._top))[:4096], "kind": kind} for path in paths]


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
        if len(self._watchers) >= MOST_WATCHERS:
            raise Refusal("too_many", f"the sandbox already has {MOST_WATCHERS} watchers")
        id = os.urandom(10).hex()
        self._watchers[id] = _Watcher(folder, recursive)
        return {"id": id}

    def changes(self, _: Wire, id: str, patience: float) -> Document:
        if not (watcher := self._watchers.get(id)):
            raise Refusal("not_found", f"the sandbox has no watcher {id}")
        return {"changes": watcher.changes(patience)}

    def unwatch(self, _: Wire, id: str) -> Document:
        if not self._watchers.pop(id, None):
            raise Refusal("not_found", f"the sandbox has no watcher {id}")
        return {}
