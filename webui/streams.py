"""Keeps the requests that hold a thread for long fewer than the threads, so that the console always answers."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from django.http import StreamingHttpResponse

from appliance.access import concurrency
from appliance.access.callers import Caller
from appliance.environment import host_settings
from appliance.errors import TooMany

MOST = host_settings.STREAMS
MOST_EACH = max(MOST * 3 // 4, 1)  # One account cannot take them all.
KEPT_SHARE = 10  # The last tenth of the places is for accounts that hold none.

_lock = threading.Lock()
_open: Counter[str] = Counter()


class Slot:
    """A place among the open streams and waits. Close it, or use it in `with`."""

    def __init__(self, owner: str) -> None:
        self._owner: str | None = owner

    def __enter__(self) -> "Slot":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with _lock:
            if self._owner is not None:
                _open[self._owner] -= 1
                if not _open[self._owner]:
                    del _open[self._owner]
                self._owner = None


def slot(caller: Caller) -> Slot:
    """Take a place, or raise TooMany at once."""
    with _lock:
        if _open.total() >= MOST:
            raise TooMany(f"the appliance is at its limit of {MOST} open streams and waits; close one or try again")
        if _open[caller.name] >= MOST_EACH:
            raise TooMany(f'"{caller.name}" is at its limit of {MOST_EACH} open streams and waits; close one first')
        if _open[caller.name] and _open.total() >= MOST - MOST // KEPT_SHARE:
            raise TooMany(
                f"the appliance is near its limit of {MOST} open streams and waits, and keeps the rest for accounts "
                f'that hold none; "{caller.name}" holds {_open[caller.name]}, so close one first'
            )
        _open[caller.name] += 1
    concurrency.leave()
    return Slot(caller.name)


def count() -> int:
    with _lock:
        return _open.total()


class _Held:
    """Django closes this when the reply ends, even if it was never read; a generator's `finally` would not run then."""

    def __init__(self, content: Iterable[Any], place: Slot) -> None:
        self._content, self._place = content, place

    def __iter__(self) -> Iterator[Any]:
        return iter(self._content)

    def close(self) -> None:
        with self._place:
            _close(self._content)


def _close(content: Iterable[Any]) -> None:
    if close := getattr(content, "close", None):
        close()


def stream(caller: Caller, content: Iterable[Any], content_type: str, **headers: str) -> StreamingHttpResponse:
    """A streamed reply that holds a place until it ends. `content` should stop once `caller.still_valid()` is false."""
    try:
        place = slot(caller)
    except TooMany:
        _close(content)  # A file on its way out of a guest holds a connection.
        raise
    response = StreamingHttpResponse(_Held(content, place), content_type=content_type)
    response["X-Accel-Buffering"] = "no"
    for name, value in headers.items():
        response[name.replace("_", "-")] = value
    return response
