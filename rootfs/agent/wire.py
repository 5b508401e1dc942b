"""Frames on a connection from the host: two 32-bit lengths, a JSON object and raw bytes."""

import errno
import io
import json
import os
import socket
import struct
from typing import Any

CHUNK = 1 << 20
_LENGTHS = struct.Struct("!II")
_CODES = {
    errno.ENOENT: "not_found",
    errno.ENOTDIR: "not_found",
    errno.EEXIST: "conflict",
    errno.ENOTEMPTY: "conflict",
    errno.ENOSPC: "disk_full",
    errno.EDQUOT: "disk_full",
    errno.EFBIG: "disk_full",
    errno.EMFILE: "too_many",
    errno.ENFILE: "too_many",
}

Document = dict[str, Any]


class Hangup(Exception):
    """The host is gone. Not an `OSError`, so that it is never taken for a file's fault."""


class Refusal(Exception):
    """A call that cannot be done, for a reason that its caller can act on."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code

    @classmethod
    def of(cls, error: OSError) -> "Refusal":
        code = "too_many" if isinstance(error, BlockingIOError) else _CODES.get(error.errno or 0, "invalid")
        reason = "the sandbox's disk is full" if error.errno == errno.ENOSPC else error.strerror or str(error)
        return cls(code, f"{shown(error.filename)}: {reason}" if isinstance(error.filename, str) else reason)


def shown(name: str) -> str:
    """A file's name as valid text: bytes that are not UTF-8 become escapes such as `\\xff`."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._reader = connection.makefile("rb")
        self.data = b""

    def close(self) -> None:
        self._reader.close()
        self._connection.close()

    def receive(self) -> Document | None:
        """The next frame's JSON, if it has any. Its bytes are left in `data`."""
        head_size, data_size = _LENGTHS.unpack(self._exactly(_LENGTHS.size))
        if head_size > 8 * CHUNK or data_size > CHUNK:
            raise Hangup
        head, self.data = self._exactly(head_size), self._exactly(data_size)
        try:
            return json.loads(head.decode()) if head else None
        except ValueError:
            raise Hangup from None

    def send(self, document: Document | None, data: bytes = b"") -> None:
        head = b"" if document is None else json.dumps(document).encode()
        try:
            self._connection.sendall(_LENGTHS.pack(len(head), len(data)) + head + data)
        except OSError:
            raise Hangup from None

    def raw(self) -> socket.socket:
        """The connection itself, for a call after whose reply there are no more frames."""
        return self._connection

    def _exactly(self, size: int) -> bytes:
        try:
            data = self._reader.read(size)
        except OSError:
            raise Hangup from None
        if len(data) < size:
            raise Hangup
        return data


class Upload(io.RawIOBase):
    """The stream that follows a call, as a file."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._rest = memoryview(b"")
        self._ended = False

    def readable(self) -> bool:
        return True

    def piece(self) -> bytes:
        """The next frame's bytes, or none at the end."""
        self._ended = self._ended or self._wire.receive() is not None
        return b"" if self._ended else self._wire.data

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(self.piece())
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
