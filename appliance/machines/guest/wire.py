"""Frames on a connection to the agent, each bounded in size and time.

A frame is two 32-bit lengths, a JSON object and raw bytes. A call is one frame each way. A stream is frames with no
JSON, and then one with: the sender's last word, which tells a whole stream from one that was cut short.
"""

import json
import select
import socket
import struct
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Self

from appliance.errors import TooLarge
from appliance.machines.guest.errors import GuestMisbehaved, GuestUnreachable, refusal
from appliance.machines.guest.replies import Fields

CHUNK = 1 << 20
MAX_DOCUMENT = 8 << 20
_LENGTHS = struct.Struct("!II")
# A stream may take its patience, and one more second for each of these that it has carried.
_SLOWEST_BYTES_PER_SECOND = 64 << 10


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def close(self) -> None:
        self._connection.close()

    def detach(self) -> socket.socket:
        """Return the connection, for a call after which it carries raw bytes."""
        self._connection.settimeout(None)
        return self._connection

    def send(self, document: Mapping[str, object] | None, data: bytes | memoryview, timeout: float) -> None:
        head = b"" if document is None else json.dumps(document, separators=(",", ":")).encode()
        if len(head) > MAX_DOCUMENT:
            raise TooLarge(f"the request to the sandbox is larger than {MAX_DOCUMENT >> 20} MiB")
        try:
            self._connection.settimeout(timeout)
            self._connection.sendall(b"".join([_LENGTHS.pack(len(head), len(data)), head, data]))
        except OSError as error:
            raise _unreachable(error) from None

    def receive(self, timeout: float, longest: int = 1 << 16) -> tuple[Fields | None, bytes]:
        """The next frame, whose JSON is at most `longest` bytes. An error that it reports is raised."""
        deadline = time.monotonic() + timeout
        head_size, data_size = _LENGTHS.unpack(self._exactly(_LENGTHS.size, deadline))
        if head_size > longest or data_size > CHUNK or head_size + data_size == 0:
            raise GuestMisbehaved("the sandbox's agent sent a reply of an impossible size")
        head, data = self._exactly(head_size, deadline), self._exactly(data_size, deadline)
        if not head:
            return None, data
        try:
            fields = Fields(json.loads(head.decode()))
        except (ValueError, RecursionError):
            raise GuestMisbehaved("the sandbox's agent sent a reply that is not JSON") from None
        if "error" in fields.raw:
            raise refusal(fields.raw["error"], fields.raw.get("message"))
        return fields, data

    def reply(self, timeout: float, longest: int = 1 << 16) -> tuple[Fields, bytes]:
        fields, data = self.receive(timeout, longest)
        if fields is None:
            raise GuestMisbehaved("the sandbox's agent sent bytes where a reply was due")
        return fields, data

    def has_news(self) -> bool:
        """Whether the agent has sent something, or hung up."""
        poller = select.poll()
        poller.register(self._connection, select.POLLIN)
        return bool(poller.poll(0))

    def _exactly(self, size: int, deadline: float) -> bytes:
        buffer = bytearray(size)
        rest = memoryview(buffer)
        try:
            while rest:
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError
                self._connection.settimeout(left)
                if not (count := self._connection.recv_into(rest)):
                    raise GuestUnreachable("the sandbox's agent closed the connection")
                rest = rest[count:]
        except OSError as error:
            raise _unreachable(error) from None
        return bytes(buffer)


def _unreachable(error: OSError) -> GuestUnreachable:
    if isinstance(error, TimeoutError):
        return GuestUnreachable("the sandbox's agent did not answer in time")
    return GuestUnreachable(f"the connection to the sandbox's agent broke: {error.strerror or error}")


class Download:
    """Bytes from the guest, in pieces of at most 1 MiB. Iterate to the end, or close it.

    `size` is what the guest announced: a hint, as the file may change. Going past the limit raises `TooLarge`, and a
    stream that is cut short raises too. Only the time spent waiting for the guest counts against it.
    """

    def __init__(
        self, wire: Wire, name: str, size: int, limit: int, patience: float, release: Callable[[Wire], None]
    ) -> None:
        self.size = size
        self._wire: Wire | None = wire
        self._name, self._limit, self._patience, self._release = name, limit, patience, release
        self._received = 0
        self._waited = 0.0
        self._check(size)

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        if self._wire is None:
            raise StopIteration
        began = time.monotonic()
        allowance = self._patience + self._received / _SLOWEST_BYTES_PER_SECOND - self._waited
        try:
            last_word, data = self._wire.receive(min(self._patience, allowance))
        except BaseException:
            self.close()
            raise
        if last_word is not None:
            wire, self._wire = self._wire, None
            self._release(wire)
            raise StopIteration
        self._waited += time.monotonic() - began
        self._received += len(data)
        self._check(self._received)
        return data

    def _check(self, size: int) -> None:
        if size > self._limit:
            self.close()
            raise TooLarge(f"{self._name} is larger than the limit of {self._limit:,} bytes")

    def close(self) -> None:
        if self._wire is not None:
            self._wire.close()
            self._wire = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
