"""Django's SQLite backend, with the write lock and the snapshots of `appliance.store.transactions`."""

import time
from contextlib import ExitStack
from typing import Any

from django.db.backends.sqlite3 import base

from appliance.store import transactions
from appliance.store.sqlite import lock


class DatabaseWrapper(base.DatabaseWrapper):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.intent = transactions.Intent()
        self._at_end = ExitStack()
        self._locked_at: float | None = None

    def _start_transaction_under_autocommit(self) -> None:
        try:
            if self.intent.writes:
                path, timeout = f"{self.settings_dict['NAME']}.lock", self.settings_dict["OPTIONS"]["timeout"]
                timeout = transactions.longest_wait.get() or timeout
                self._at_end.enter_context(lock.holding(path, timeout, self.intent.urgent))
                self.cursor().execute("BEGIN IMMEDIATE")
                self._locked_at = time.monotonic()
            else:
                self.cursor().execute("PRAGMA query_only=ON")
                self._at_end.callback(self.connection.execute, "PRAGMA query_only=OFF")
                self.cursor().execute("BEGIN DEFERRED")
        except BaseException:
            self._end()
            raise

    def _commit(self) -> Any:
        result = super()._commit()  # type: ignore[misc]
        self._end()  # After a failed commit the lock is held until the rollback.
        return result

    def _rollback(self) -> Any:
        try:
            return super()._rollback()  # type: ignore[misc]
        finally:
            self._end()

    def _close(self) -> Any:
        self._end()
        return super()._close()  # type: ignore[misc]

    def _end(self) -> None:
        held = time.monotonic() - self._locked_at if self._locked_at else 0
        limit, self.intent, self._locked_at = self.intent.limit, transactions.Intent(), None
        self._at_end.close()
        if held > limit:
            transactions.report_long_hold(held)
