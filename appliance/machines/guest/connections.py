"""Opens and reuses connections to a guest's agent, and carries one call, upload or download over each."""

import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Self

from appliance.machines.guest.errors import GuestUnreachable
from appliance.machines.guest.replies import Fields
from appliance.machines.guest.wire import CHUNK, Download, Wire

LONGEST_DISK_JOB = 120.0


class Connections:
    def __init__(self, connect: Callable[[], socket.socket], patience: float = 30.0) -> None:
        self._connect = connect
        self._patience = patience
        self._lock = threading.Lock()
        self._holders = 0
        self._idle: Wire | None = None

    def __enter__(self) -> Self:
        with self._lock:
            self._holders += 1
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders and self._idle:
                self._idle.close()
                self._idle = None

    def _call(
        self, call: str, data: bytes = b"", *, wait: float = 0.0, longest: int = 1 << 16, **arguments: object
    ) -> tuple[Fields, bytes]:
        with self._wire() as wire:
            wire.send({"call": call, **arguments}, data, self._patience)
            return wire.reply(wait + self._patience, longest)

    def _upload(self, call: str, content: bytes | Iterable[bytes], **arguments: object) -> Fields:
        with self._wire() as wire:
            wire.send({"call": call, **arguments}, b"", self._patience)
            try:
                for piece in [content] if isinstance(content, bytes) else content:
                    for at in range(0, len(piece), CHUNK):
                        wire.send(None, memoryview(piece)[at : at + CHUNK], self._patience)
                        # The agent speaks early only to refuse, and then there is no use in sending the rest.
                        if wire.has_news():
                            raise wire.reply(self._patience)[0].bad("reply")
                wire.send({}, b"", self._patience)
            except GuestUnreachable:
                if wire.has_news():
                    wire.reply(1.0)
                raise
            return wire.reply(self._patience + LONGEST_DISK_JOB)[0]

    def _download(self, call: str, name: str, limit: int, **arguments: object) -> Download:
        wire = self._take()
        try:
            wire.send({"call": call, **arguments}, b"", self._patience)
            size = wire.reply(self._patience)[0].integer("size")
        except BaseException:
            wire.close()
            raise
        return Download(wire, name, size, limit, self._patience, self._release)

    @contextmanager
    def _wire(self) -> Iterator[Wire]:
        wire = self._take()
        try:
            yield wire
        except BaseException:
            wire.close()
            raise
        self._release(wire)

    def _take(self) -> Wire:
        with self._lock:
            wire, self._idle = self._idle, None
        try:
            return wire or Wire(self._connect())
        except OSError as error:
            raise GuestUnreachable(f"the sandbox's agent cannot be reached: {error.strerror or error}") from None

    def _release(self, wire: Wire) -> None:
        with self._lock:
            if self._holders and self._idle is None:
                self._idle = wire
                return
        wire.close()
