"""Answers the host's calls, with a thread for each connection."""

import socket
import threading
import time
import traceback
from collections.abc import Callable, Mapping

from .wire import Document, Hangup, Refusal, Wire

# A call returns its reply, or None when it has sent the reply itself.
Call = Callable[..., Document | None]

_SPARE_THREADS = 4


def start(listener: socket.socket, calls: Mapping[str, Call]) -> None:
    listener.setblocking(True)
    server = _Server(listener, calls)
    for _ in range(_SPARE_THREADS):
        server.add_thread()


class _Server:
    """Threads wait in `accept` themselves, so that none has to be started or woken between a call and its answer."""

    def __init__(self, listener: socket.socket, calls: Mapping[str, Call]) -> None:
        self._listener = listener
        self._calls = calls
        self._lock = threading.Lock()
        self._waiting = 0

    def add_thread(self) -> None:
        with self._lock:
            try:
                threading.Thread(target=self._work, daemon=True).start()
            except RuntimeError:
                return  # Out of threads: connections queue until one is free.
            self._waiting += 1

    def _work(self) -> None:
        while True:
            try:
                wire = Wire(self._listener.accept()[0])
            except OSError:  # A restore resets the connections that were on their way.
                time.sleep(0.01)
                continue
            with self._lock:
                self._waiting -= 1
                last = not self._waiting
            if last:
                self.add_thread()
            try:
                self._converse(wire)
            except (Hangup, MemoryError):
                pass
            finally:
                wire.close()
            with self._lock:
                if self._waiting >= _SPARE_THREADS:
                    return
                self._waiting += 1

    def _converse(self, wire: Wire) -> None:
        while (refusal := self._answer(wire)) is None:
            pass
        wire.send({"error": refusal.code, "message": str(refusal)[:1000]})
        # Closing over the rest of an upload could reset the connection before the host has read why.
        while True:
            wire.receive()

    def _answer(self, wire: Wire) -> Refusal | None:
        request = wire.receive()
        if not isinstance(request, dict):
            raise Hangup
        try:
            if (reply := self._calls[request.pop("call")](wire, **request)) is not None:
                wire.send(reply)
        except Hangup:
            raise
        except Refusal as refusal:
            return refusal
        except OSError as error:
            return Refusal.of(error)
        except Exception as error:
            traceback.print_exc()
            return Refusal("failed", repr(error))
        return None
