"""Lets each account work on only a few requests at once, and has the rest wait in order.

All requests share one interpreter and one write lock, so 200 at once from one account would leave another account's
request a two-hundredth of either. A request that waits here uses neither. The counts are the web process's own.
"""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from appliance.errors import TooMany
from appliance.store import transactions

AT_ONCE = 4
MOST_WAITING = 384  # Of all accounts together. Each holds a thread.
WAIT_SECONDS = 60


class RateLimited(TooMany):
    """Nothing was done, so the same request can be sent again after `retry_after` seconds."""

    code = "rate_limited"
    retry_after = 1


@dataclass
class _Queue:
    working: int = 0
    waiting: deque[threading.Event] = field(default_factory=deque)


@dataclass
class _Request:
    urgent: bool
    admitted: bool = False
    place: ExitStack = field(default_factory=ExitStack)


_lock = threading.Lock()
_queues: dict[tuple[str, bool], _Queue] = {}
_writers: "WeakValueDictionary[tuple[str, bool], threading.Lock]" = WeakValueDictionary()
_request: ContextVar[_Request | None] = ContextVar("request", default=None)


@contextmanager
def request(urgent: bool = False) -> Iterator[None]:
    """Frame one request. Urgent ones queue apart, so that a lockdown does not wait behind its own account's flood."""
    current = _Request(urgent)
    mark, writer_mark = _request.set(current), transactions.own_queue.set(None)
    try:
        with current.place:
            yield
    finally:
        transactions.own_queue.reset(writer_mark)
        _request.reset(mark)


def enter(account: str) -> bool:
    """Wait until the request at hand may work, and say whether it had to wait. Outside `request` this does nothing."""
    current = _request.get()
    if current is None or current.admitted:
        return False
    key = (account, current.urgent)
    turn = _join(key)
    if turn and not turn.wait(WAIT_SECONDS):
        with _lock:
            if not turn.is_set():
                _queues[key].waiting.remove(turn)
                raise RateLimited(f"this request waited {WAIT_SECONDS} s behind others of its account; try again")
    current.admitted = True
    current.place.callback(_pass_on, key)
    with _lock:  # This lasts beyond `leave`, since streams and waits write too.
        transactions.own_queue.set(_writers.setdefault(key, threading.Lock()))
    return turn is not None


def leave() -> None:
    """Let the account's next request work, because the one at hand goes on as a stream or a wait."""
    if current := _request.get():
        current.place.close()


def is_urgent() -> bool:
    current = _request.get()
    return bool(current and current.urgent)


def waiting() -> int:
    with _lock:
        return _waiting()


def _waiting() -> int:
    return sum(len(queue.waiting) for queue in _queues.values())


def _join(key: tuple[str, bool]) -> threading.Event | None:
    with _lock:
        queue = _queues.setdefault(key, _Queue())
        if queue.working < AT_ONCE:
            queue.working += 1
            return None
        # An account gets at most twice the places that are still free, so some are always left for the next one.
        if len(queue.waiting) >= 2 * (MOST_WAITING - _waiting()):
            raise RateLimited(f"{len(queue.waiting)} requests of this account are waiting already; send fewer at once")
        queue.waiting.append(turn := threading.Event())
        return turn


def _pass_on(key: tuple[str, bool]) -> None:
    with _lock:
        queue = _queues[key]
        if queue.waiting:
            queue.waiting.popleft().set()
        elif queue.working > 1:
            queue.working -= 1
        else:
            del _queues[key]
