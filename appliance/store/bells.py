"""Wake-up calls between the processes.

A bell carries only a topic and may be lost, so whoever waits reads the database afterwards, and waits with a timeout.
"""

import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from django.conf import settings

from appliance import hangups, heartbeat
from appliance.unixsockets import short_name

HANGUP_SECONDS = 0.5

_lock = threading.Lock()
_subscribers: defaultdict[str, list[Callable[[], None]]] = defaultdict(list)


def ring(topic: str, *processes: str) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sender:
        for process in processes:
            with suppress(OSError), short_name(settings.LAYOUT.bells / process) as name:
                sender.sendto(topic.encode(), name)


def is_listening(process: str) -> bool:
    """Whether `process` runs. Each begins to listen once it is ready."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        try:
            with short_name(settings.LAYOUT.bells / process) as name:
                probe.connect(name)
        except OSError:
            return False
    return True


def listen(process: str) -> None:
    """Start delivering the bells that are rung for `process`, which is this one, and answering for its health."""
    path = settings.LAYOUT.bells / process
    path.unlink(missing_ok=True)
    receiver = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    with short_name(path) as name:
        receiver.bind(name)
    path.chmod(0o660)
    threading.Thread(target=_deliver, args=(receiver,), name="bells", daemon=True).start()
    heartbeat.serve(settings.LAYOUT.bells, process)


def _deliver(receiver: socket.socket) -> None:
    while True:
        topic = receiver.recv(256).decode(errors="replace")
        with _lock:
            callbacks = list(_subscribers.get(topic, ()))
        for callback in callbacks:
            callback()


def subscribe(topic: str, callback: Callable[[], None]) -> None:
    with _lock:
        _subscribers[topic].append(callback)


@contextmanager
def watching(*topics: str) -> Iterator[Callable[[float], bool]]:
    """Yield `wait(seconds)`, which returns early for any bell rung since the block began or it last returned.

    In a request, `wait` raises once the client has hung up.
    """
    rung = threading.Event()

    def wait(seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            heard = rung.wait(min(deadline - time.monotonic(), HANGUP_SECONDS))
            hangups.check()
            if heard or time.monotonic() >= deadline:
                rung.clear()
                return heard

    for topic in topics:
        subscribe(topic, rung.set)
    try:
        yield wait
    finally:
        with _lock:
            for topic in topics:
                _subscribers[topic].remove(rung.set)
                if not _subscribers[topic]:
                    del _subscribers[topic]
