"""Turns a connection from the host into a pipe to a TCP port of this guest."""

import contextlib
import socket
import threading

from .resolver import OWN_ADDRESS
from .wire import Hangup, Refusal, Wire

# A server that binds `localhost` may have only the second, and one that binds the host name has only the third.
_ADDRESSES = [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"), (socket.AF_INET, OWN_ADDRESS)]
_CONNECT_SECONDS = 10
_BUFFER = 1 << 16


def open_port(wire: Wire, port: int) -> None:
    """Reply once connected, and then copy bytes both ways until either end stops sending."""
    with _connect(port) as server:
        host = wire.raw()
        wire.send({})
        inward = threading.Thread(target=_copy, args=(host, server), daemon=True)
        with contextlib.suppress(RuntimeError):  # Out of threads: the host sees the pipe close.
            inward.start()
            _copy(server, host)
            _shut(server)  # The other thread may be writing to a server that no longer reads.
            inward.join()
    raise Hangup


def _connect(port: int) -> socket.socket:
    if not 0 < port < 65536:
        raise Refusal("invalid", "a port is a number from 1 to 65535")
    for family, address in _ADDRESSES:
        with contextlib.suppress(OSError), socket.socket(family) as server:
            server.settimeout(_CONNECT_SECONDS)
            try:
                server.connect((address, port))
            except TimeoutError:
                raise Refusal("nothing_listens", f"the server on port {port} takes no more connections") from None
            server.settimeout(None)
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return socket.socket(fileno=server.detach())
    raise Refusal("nothing_listens", f"nothing listens on port {port} in the sandbox")


def _copy(source: socket.socket, sink: socket.socket) -> None:
    """Copy until `source` ends. If `sink` fails first, what it has sent is left for the other direction to deliver."""
    with contextlib.suppress(OSError):
        while data := source.recv(_BUFFER):
            try:
                sink.sendall(data)
            except OSError:
                return
    _shut(sink)


def _shut(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
