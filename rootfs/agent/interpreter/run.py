"""One piece of code, and the output of it that the host has yet to read."""

import struct
import threading
import time

from ..wire import Document

MOST_OUTPUT = 16 << 20
# Code whose output nobody asks for in this long has lost its caller, as in the fork of a sandbox that was running it.
UNREAD_SECONDS = 30.0
_MOST_HELD = 256 << 10
_HEAD = struct.Struct("!cI")


class Run:
    """The output is records: a letter for the source, a 32-bit length and the bytes. `cause` is why it must stop."""

    def __init__(self, code: str, env: dict[str, str]) -> None:
        self.code, self.env = code, env
        self.count = 0
        self.lost_state = False
        self.cause = ""
        self.end: Document | None = None
        self.wanted = True
        self._read_at = time.monotonic()
        self._changed = threading.Condition()
        self._held = bytearray()
        self._offset = 0
        self._size = 0

    def has_room(self) -> bool:
        return len(self._held) < _MOST_HELD

    def is_unread(self) -> bool:
        return time.monotonic() - self._read_at > UNREAD_SECONDS

    def stop(self, cause: str) -> None:
        self.cause = self.cause or cause

    def abandon(self) -> None:
        with self._changed:
            self.stop("unread")
            self.wanted = False
            self._held.clear()

    def add(self, pieces: list[tuple[bytes, bytes]], end: Document | None = None) -> None:
        with self._changed:
            for kind, data in pieces:
                room = max(MOST_OUTPUT - self._size, 0)
                self._size += len(data)
                if len(data) > room:
                    self.stop("output")
                if self.wanted and (data := data[:room]):
                    self._held += _HEAD.pack(kind, len(data)) + data
            if end is not None:
                self.end = {"cause": self.cause, **end}
            self._changed.notify_all()

    def read(self, offset: int, patience: float) -> tuple[Document, bytes]:
        """Return the records from `offset`. Those before it have arrived, and are dropped."""
        with self._changed:
            self._read_at = time.monotonic()
            del self._held[: max(offset - self._offset, 0)]
            self._offset = max(offset, self._offset)
            self._changed.wait_for(lambda: self._held or self.end, patience)
            return {"count": self.count, "lost_state": self.lost_state, "end": self.end}, bytes(self._held)
