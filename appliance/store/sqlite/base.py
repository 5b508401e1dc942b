"""SQLite's own busy timeout starves some writers, so each transaction first queues on a file lock."""

import fcntl
import os
from concurrent.futures import Future
from threading import Thread
from typing import Any

from django.db import OperationalError
from django.db.backends.sqlite3 import base


class DatabaseWrapper(base.DatabaseWrapper):
    turn: int | None = None

    def _start_transaction_under_autocommit(self) -> None:
        self.turn = _take_turn(f"{self.settings_dict['NAME']}.lock", self.settings_dict["OPTIONS"]["timeout"])
        try:
            super()._start_transaction_under_autocommit()  # type: ignore[misc]
        except BaseException:
            self._end_turn()
            raise

    def _commit(self) -> Any:
        result = super()._commit()  # type: ignore[misc]
        self._end_turn()  # After a failed commit the turn lasts until the rollback.
        return result

    def _rollback(self) -> Any:
        try:
            return super()._rollback()  # type: ignore[misc]
        finally:
            self._end_turn()

    def _close(self) -> Any:
        try:
            return super()._close()  # type: ignore[misc]
        finally:
            self._end_turn()

    def _end_turn(self) -> None:
        if self.turn is not None:
            fcntl.flock(self.turn, fcntl.LOCK_UN)  # A child between fork and exec shares the descriptor.
            os.close(self.turn)
            self.turn = None


def _take_turn(path: str, patience: float) -> int:
    try:
        lock = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o660)
    except OSError as error:
        raise OperationalError(f"cannot open {path}: {error.strerror}") from error
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return lock
    except BlockingIOError:
        pass

    # flock has no timeout, so a thread does the waiting, and gives up a turn that comes too late.
    taken: Future[None] = Future()

    def wait() -> None:
        fcntl.flock(lock, fcntl.LOCK_EX)
        taken.set_result(None)

    Thread(target=wait, daemon=True).start()
    try:
        taken.result(patience)
    except TimeoutError:
        taken.add_done_callback(lambda _: os.close(lock))
        raise OperationalError(f"another writer has held the database for {patience:g} s") from None
    return lock
