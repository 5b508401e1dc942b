"""Samples the guest's use of its processors, memory and disk, and keeps the last hour."""

import contextlib
import os
import socket
import threading
import time
from collections import deque

from .wire import Document, Wire

PERIOD_SECONDS = 5
KEPT = 720


class Metrics:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._samples: deque[tuple[str, Document]] = deque(maxlen=KEPT)
        self._ticks = _processor_ticks()
        threading.Thread(target=self._watch, daemon=True).start()

    def report(self, _: Wire) -> Document:
        """Return the samples, ending with one of now. A clone leaves out those taken under its source's name."""
        with self._lock:
            own = [sample for hostname, sample in self._samples if hostname == socket.gethostname()]
            return {"samples": [*own, _sample(self._ticks, _processor_ticks())]}

    def _watch(self) -> None:
        while True:
            time.sleep(PERIOD_SECONDS)
            with self._lock, contextlib.suppress(OSError, MemoryError):
                before, self._ticks = self._ticks, _processor_ticks()
                self._samples.append((socket.gethostname(), _sample(before, self._ticks)))


def _processor_ticks() -> tuple[int, int]:
    """Return the ticks that the processors have been busy, and all ticks, since the boot."""
    with open("/proc/stat", "rb") as file:
        ticks = [int(word) for word in file.readline().split()[1:9]]
    return sum(ticks) - ticks[3] - ticks[4], sum(ticks)  # The two are idle, and waiting for the disk.


def _sample(before: tuple[int, int], now: tuple[int, int]) -> Document:
    with open("/proc/meminfo", "rb") as file:
        memory = {name: int(kib) << 10 for name, kib, *_ in map(bytes.split, file)}
    disk, busy, elapsed = os.statvfs("/"), now[0] - before[0], now[1] - before[1]
    return {
        "time": time.time(),
        "cpu_permille": min(max(1000 * busy // elapsed, 0), 1000) if elapsed > 0 else 0,
        "memory_total": memory[b"MemTotal:"],
        "memory_used": max(memory[b"MemTotal:"] - memory[b"MemAvailable:"], 0),
        "memory_cached": memory[b"Cached:"],
        "disk_total": disk.f_blocks * disk.f_frsize,
        "disk_used": (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
    }
