"""Writes any number of rows without keeping the write lock from others."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

from appliance.store.transactions import write_lock

T = TypeVar("T")

TURN_SECONDS = 0.01  # The commit comes on top of this, and takes longer than the writes if the rows are large.
REST_SECONDS = 0.005


def write_each(items: Iterable[T], write: Callable[[T], object]) -> None:
    """Call `write` for each item under the write lock, committing and letting others in after each short turn."""
    left = deque(items)
    while left:
        with write_lock():
            turn_ends = time.monotonic() + TURN_SECONDS
            write(left.popleft())
            while left and time.monotonic() < turn_ends:
                write(left.popleft())
        if left:
            time.sleep(REST_SECONDS)
