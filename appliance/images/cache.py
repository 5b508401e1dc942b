"""Keeps what is slow to build, under a hash of its inputs, for any number of builders at once."""

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from appliance.errors import Unavailable
from appliance.layout import cache_folder

Progress = Callable[[str], None]

# An appliance links or copies what it uses into its data folder, so only a build in progress needs an old entry.
KEEP_UNUSED_SECONDS = 24 * 3600


def silent(message: str) -> None:
    """The progress callback of a caller that shows none."""


def fingerprint(*inputs: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in inputs:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()[:20]


def cached(kind: str, key: str, build: Callable[[Path], None], progress: Progress = silent) -> Path:
    """The folder that `build` filled for this key. It appears whole or not at all."""
    shelf = cache_folder().absolute() / kind
    entry = shelf / key
    try:
        if not entry.is_dir():
            shelf.mkdir(parents=True, exist_ok=True)
            with _locked(shelf, progress):
                if not entry.is_dir():
                    _fill(entry, build)
                    _evict(shelf)
        if os.access(entry, os.W_OK):
            os.utime(entry)
    except OSError as error:
        raise Unavailable(f"cannot build {kind} in {shelf}: {error}; FUMEHOOD_CACHE names another folder") from error
    return entry


@contextmanager
def _locked(shelf: Path, progress: Progress) -> Iterator[None]:
    with open(shelf / ".lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            progress(f"{shelf.name}: waiting for another build")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _fill(entry: Path, build: Callable[[Path], None]) -> None:
    partial = entry.with_name(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        build(partial)
        for file in partial.iterdir():
            if file.is_file():
                with open(file, "rb") as written:
                    os.fsync(written.fileno())
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _evict(shelf: Path) -> None:
    for entry in shelf.iterdir():
        if entry.is_dir() and entry.stat().st_mtime < time.time() - KEEP_UNUSED_SECONDS:
            # Renamed first, so that nobody finds half an entry.
            shutil.rmtree(entry.rename(shelf / ".partial"))
