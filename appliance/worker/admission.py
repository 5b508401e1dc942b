"""Decides which queued work starts next. Pure: it is given the queue and what is left of the host."""

from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Work(NamedTuple):
    id: str
    owner: str
    memory_mib: int
    ends_soon: bool


def choose(
    queued: Iterable[Work],
    active: list[Work],
    *,
    concurrency: Mapping[str, int],
    last_served: Mapping[str, int],
    memory_mib: int,
    slots: int,
) -> list[Work]:
    """Choose up to `slots` of `queued` (oldest first). The owner with least running goes first, then by turns."""
    lines: dict[str, deque[Work]] = {}
    for work in queued:
        lines.setdefault(work.owner, deque()).append(work)
    running = Counter(work.owner for work in active)
    free = memory_mib - sum(work.memory_mib for work in active)
    held_for_long = sum(work.memory_mib for work in active if not work.ends_soon)

    chosen: list[Work] = []
    while lines and len(chosen) < slots:
        owner = min(lines, key=lambda name: (running[name], last_served.get(name, 0)))
        work = lines[owner][0]
        if running[owner] >= concurrency[owner] or work.memory_mib > memory_mib - held_for_long:
            del lines[owner]
        elif work.memory_mib > free:
            break  # It fits once short tasks end. Small work that went past it could starve it.
        else:
            chosen.append(lines[owner].popleft())
            running[owner] += 1
            free -= work.memory_mib
            if not lines[owner]:
                del lines[owner]
    return chosen
