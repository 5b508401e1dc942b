"""Accepts one VM's connections. The socket that they arrive on is the sandbox's identity."""

import asyncio
import logging
import socket
from collections.abc import Callable

log = logging.getLogger(__name__)


class Listener:
    def __init__(self, sandbox: str, sock: socket.socket, serve: Callable[[socket.socket], None]) -> None:
        self._sandbox, self._sock, self._serve = sandbox, sock, serve
        self._loop = asyncio.get_running_loop()
        sock.setblocking(False)
        self._resume()

    def close(self) -> None:
        self._loop.remove_reader(self._sock.fileno())
        self._sock.close()

    def _accept(self) -> None:
        """Takes one connection in each round of the loop, so that a flood of them cannot fill the round."""
        try:
            sock, _ = self._sock.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return self._pause(0.05)  # A listener that was shut down stays readable for ever.
        except OSError as error:
            log.warning("cannot accept a connection of sandbox %s: %s", self._sandbox, error)
            return self._pause(1)
        self._serve(sock)

    def _pause(self, seconds: float) -> None:
        self._loop.remove_reader(self._sock.fileno())
        self._loop.call_later(seconds, self._resume)

    def _resume(self) -> None:
        if self._sock.fileno() >= 0:
            self._loop.add_reader(self._sock.fileno(), self._accept)
