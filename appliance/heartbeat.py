"""Lets a process's loops say that they still turn, and lets another process ask.

Beats are kept in memory and asked for over a unix socket, so they need no write lock and no free disk.
"""

import json
import logging
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from appliance.unixsockets import short_name

log = logging.getLogger(__name__)

STALE_SECONDS = 20.0
ANSWER_SECONDS = 2.0

_beats: dict[str, tuple[float, str]] = {}


def beat(loop: str, unwell: str = "") -> None:
    """Say that `loop` has come round, and why it cannot do its job, if it cannot. It never blocks.

    `/readyz` shows the reason to anybody, so give a fixed sentence and leave an error's own text to the log.
    """
    _beats[loop] = (time.monotonic(), unwell)


def complaints() -> list[str]:
    """List what is wrong with the loops of this process."""
    found = []
    for loop, (when, unwell) in _beats.copy().items():
        if time.monotonic() - when > STALE_SECONDS:
            found.append(f"its {loop} has been stuck for over {STALE_SECONDS:g} s")
        elif unwell:
            found.append(unwell)
    return found


def serve(folder: Path, process: str) -> None:
    """Start answering `ask` for `process`, which is this one."""
    path = _address(folder, process)
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with short_name(path) as name:
        listener.bind(name)
    path.chmod(0o660)
    listener.listen()
    threading.Thread(target=_answer, args=(listener,), name="heartbeat", daemon=True).start()


def ask(folder: Path, process: str) -> list[str]:
    """Ask `process` what is wrong with its loops. Raise OSError if it does not run, or does not answer in time."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(ANSWER_SECONDS)
        with short_name(_address(folder, process)) as name:
            connection.connect(name)
        with connection.makefile("rb") as answer:
            if not (line := answer.readline()):
                raise ConnectionResetError
            return list(json.loads(line))


def _address(folder: Path, process: str) -> Path:
    return folder / f"{process}.health"


def _answer(listener: socket.socket) -> None:
    while True:
        try:
            connection = listener.accept()[0]
        except OSError as error:
            log.error("cannot answer a health check: %s", error)
            time.sleep(1)
            continue
        with connection, suppress(OSError):  # Whoever asked has given up.
            connection.sendall(json.dumps(complaints()).encode() + b"\n")
