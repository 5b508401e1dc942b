"""Carries many byte streams over one serial link, where there is no vsock. The host's relay runs the same code.

A frame is a kind, a stream's number, a length, the payload and one closing byte. Each stream has a window, so a reader
that stalls holds up only its own stream. The host numbers its streams evenly and the guest oddly.

A restored guest meets a new relay, perhaps in the middle of a frame. So a relay begins with enough zeros to finish any
frame, which spoils that frame's closing byte, and then a HELLO with a random number. The guest drops all its streams
and echoes it, and the relay ignores all that comes before the echo. After that, a broken rule ends the relay.
"""

import contextlib
import os
import select
import socket
import struct
import sys

HELLO, OPEN, DATA, CREDIT, EOF, CLOSE = range(1, 7)
HEADER = struct.Struct("!BQH")
CLOSING = 0xA5
MAX_PAYLOAD = 32 * 1024 - HEADER.size - 1  # A whole frame is what the guest's driver takes in one write.
WINDOW = 256 * 1024
MAX_GUEST_STREAMS = 384  # Above the gateway's own limit, so that the gateway gets to refuse, and to record it.
MAX_HOST_STREAMS = 2048
HIGH_WATER = 128 * 1024  # With this much waiting for the link, no more is read from the streams.
FLOOD = 1024 * 1024  # With this much waiting, the relay stops listening to a guest that does not listen to it.

EDGES = select.EPOLLIN | select.EPOLLOUT | select.EPOLLET


class Violation(Exception):
    """The other end broke the protocol."""


def frame(kind: int, number: int, payload: bytes = b"") -> bytes:
    return b"%b%b%c" % (HEADER.pack(kind, number, len(payload)), payload, CLOSING)


class Stream:
    def __init__(self, number: int, local: socket.socket) -> None:
        self.number = number
        self.local = local
        self.credit = WINDOW  # How much more we may send.
        self.allowance = WINDOW  # How much more the other end may send.
        self.pending = bytearray()  # Received, and not yet taken by the local socket.
        self.sent_eof = self.got_eof = self.got_close = False
        self.deaf = False  # The local socket takes no more.


class Multiplexer:
    """Sends connections to `listener` across `link`, and connects those that come across to the socket at `target`."""

    def __init__(self, link: int, listener: socket.socket, target: str, *, host: bool) -> None:
        self.link, self.listener, self.target, self.host = link, listener, target, host
        self.incoming, self.outgoing = bytearray(), bytearray()
        self.streams: dict[int, Stream] = {}
        self.by_descriptor: dict[int, Stream] = {}
        self.readable: dict[int, Stream] = {}  # In the order of their turns.
        self.counts = [0, 0]  # Open streams: the host's, the guest's.
        self.next_number = 2 if host else 1
        self.link_readable = self.link_writable = True
        self.awaited = b""
        if host:
            self.awaited = frame(HELLO, 0, os.urandom(16))
            self.outgoing += bytes(HEADER.size + MAX_PAYLOAD + 1) + self.awaited
        os.set_blocking(link, False)
        listener.setblocking(False)
        self.poller = select.epoll()
        self.poller.register(link, EDGES)
        self.poller.register(listener, select.EPOLLIN)

    def run(self) -> None:
        """Returns, on the host, when the VM has gone."""
        while True:
            if self._may_read_link() and not self._read_link():
                return
            while self.readable and len(self.outgoing) < HIGH_WATER:
                self._read_stream(self.readable.pop(next(iter(self.readable))))
            self._write_link()
            busy = self._may_read_link() or (self.readable and len(self.outgoing) < HIGH_WATER)
            for descriptor, events in self.poller.poll(0 if busy else -1, 64):
                if descriptor == self.link:
                    if self.host and events & select.EPOLLHUP:
                        return
                    self.link_readable |= bool(events & select.EPOLLIN)
                    self.link_writable = True
                elif stream := self.by_descriptor.get(descriptor):
                    if events & select.EPOLLHUP:
                        stream.deaf = True
                    if events & select.EPOLLIN and not stream.sent_eof and not stream.got_close:
                        self.readable[stream.number] = stream
                    self._deliver(stream)
                else:
                    self._accept()

    def _may_read_link(self) -> bool:
        return self.link_readable and not (self.host and len(self.outgoing) > FLOOD)

    def _read_link(self) -> bool:
        # The guest's driver hands over one page a read, so gather several before parsing.
        while len(self.incoming) < HIGH_WATER:
            try:
                chunk = os.read(self.link, 65536)
            except BlockingIOError:
                self.link_readable = False
                break
            except ConnectionError:
                return False
            if not chunk:
                if self.host:
                    return False
                self.link_readable = False  # No host is attached just now.
                break
            self.incoming += chunk
        self._parse()
        return True

    def _write_link(self) -> None:
        while self.outgoing and self.link_writable:
            try:
                del self.outgoing[: os.write(self.link, self.outgoing)]
            except (BlockingIOError, ConnectionError):
                self.link_writable = False

    def _parse(self) -> None:
        buffer = self.incoming
        if self.awaited:
            found = buffer.find(self.awaited)
            if found < 0:
                del buffer[: -len(self.awaited)]
                return
            del buffer[: found + len(self.awaited)]
            self.awaited = b""
        while len(buffer) > HEADER.size:
            if not buffer[0] and not self.host:
                buffer[:] = buffer.lstrip(b"\0")
                continue
            kind, number, length = HEADER.unpack_from(buffer)
            end = HEADER.size + length
            if length > MAX_PAYLOAD:
                raise Violation("a frame is too long")
            if len(buffer) <= end:
                return
            payload, whole = buffer[HEADER.size : end], buffer[end] == CLOSING
            del buffer[: end + 1]
            if whole:
                self._handle(kind, number, payload)
            elif self.host:
                raise Violation("a frame lacks its closing byte")

    def _handle(self, kind: int, number: int, payload: bytearray) -> None:
        if kind == HELLO and not self.host:
            for old in list(self.streams.values()):
                self._forget(old)
            self.outgoing[:] = frame(HELLO, 0, bytes(payload))
        elif kind == OPEN:
            self._connect(number)
        elif kind not in (DATA, CREDIT, EOF, CLOSE):
            raise Violation("a frame is of an unknown kind")
        elif stream := self.streams.get(number):  # Else we closed it while this frame was on its way.
            if kind == CREDIT:
                starved = not stream.credit
                stream.credit += int.from_bytes(payload[:4], "big")
                if stream.credit > WINDOW:
                    raise Violation("credit was given for bytes that were never sent")
                if starved and not stream.sent_eof and not stream.got_close:
                    self.readable[number] = stream
                return
            if kind == DATA:
                stream.allowance -= len(payload)
                if stream.allowance < 0 or stream.got_eof:
                    raise Violation("data came beyond a stream's window or its end")
                stream.pending += payload
            else:
                stream.got_eof = True
                if kind == CLOSE:
                    stream.got_close = True
                    self.readable.pop(number, None)
                    with contextlib.suppress(OSError):
                        stream.local.shutdown(socket.SHUT_RD)  # Or a blocked writer would never read what is pending.
            self._deliver(stream)

    def _accept(self) -> None:
        try:
            local, _ = self.listener.accept()
        except BlockingIOError:
            return
        if self._full(self.next_number):
            local.close()
            return
        local.setblocking(False)
        self.outgoing += frame(OPEN, self.next_number)
        self._remember(Stream(self.next_number, local))
        self.next_number += 2

    def _connect(self, number: int) -> None:
        if number in self.streams or number % 2 == self.next_number % 2:
            raise Violation("a stream was opened with a number that is not free")
        if not self._full(number):
            local = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            if not local.connect_ex(self.target):
                self._remember(Stream(number, local))
                return
            local.close()
        self.outgoing += frame(CLOSE, number)

    def _full(self, number: int) -> bool:
        return self.counts[number % 2] >= (MAX_GUEST_STREAMS if number % 2 else MAX_HOST_STREAMS)

    def _read_stream(self, stream: Stream) -> None:
        if not stream.credit:
            return
        try:
            data = stream.local.recv(min(stream.credit, MAX_PAYLOAD))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            stream.credit -= len(data)
            self.outgoing += frame(DATA, stream.number, data)
            self.readable[stream.number] = stream
        else:
            stream.sent_eof = True
            self.outgoing += frame(EOF, stream.number)
            self._deliver(stream)

    def _deliver(self, stream: Stream) -> None:
        """Hands the local socket what it will take, gives credit for it, and closes a stream that is over."""
        if stream.pending and not stream.deaf:
            try:
                del stream.pending[: stream.local.send(stream.pending, socket.MSG_NOSIGNAL)]
            except BlockingIOError:
                pass
            except OSError:
                stream.deaf = True
        if stream.deaf:
            stream.pending.clear()
        elif stream.got_eof and not stream.pending:
            stream.deaf = True
            with contextlib.suppress(OSError):
                stream.local.shutdown(socket.SHUT_WR)
        if stream.deaf and (stream.sent_eof or stream.got_close):
            if not stream.got_close:
                self.outgoing += frame(CLOSE, stream.number)
            self._forget(stream)
        elif (taken := WINDOW - stream.allowance - len(stream.pending)) >= WINDOW // 4:
            stream.allowance += taken
            self.outgoing += frame(CREDIT, stream.number, taken.to_bytes(4, "big"))

    def _remember(self, stream: Stream) -> None:
        self.streams[stream.number] = self.by_descriptor[stream.local.fileno()] = stream
        self.counts[stream.number % 2] += 1
        self.poller.register(stream.local, EDGES)

    def _forget(self, stream: Stream) -> None:
        del self.streams[stream.number], self.by_descriptor[stream.local.fileno()]
        self.readable.pop(stream.number, None)
        self.counts[stream.number % 2] -= 1
        stream.local.close()


def main(port: str, folder: str) -> None:
    """The guest's end, between the serial port and the sockets that agent/transport.py uses."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"{folder}/egress")
    listener.listen(1024)
    Multiplexer(os.open(port, os.O_RDWR), listener, f"{folder}/agent", host=False).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
