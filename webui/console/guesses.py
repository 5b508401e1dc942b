"""Bounds how fast passwords can be tried, beyond the lockout of one name at one address. Counts are in memory."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from django.core.cache import cache

from appliance.access.callers import Caller
from appliance.errors import Invalid, TooMany

MISSES_BY_ADDRESS = 20  # With no minute of rest between them, whatever the names.
MISSES_BY_SESSION = 5  # Likewise, by a user who is asked for their password again.
MOST_WAITING = 4

_turn = threading.Condition()
_waiting: Counter[str] = Counter()
_trying: set[str] = set()


@contextmanager
def turn(who: str, most_misses: int) -> Iterator[None]:
    """Allow one try at a time. A hash is slow, so parallel tries would all begin before the first was counted."""
    with _turn:
        if _waiting[who] >= MOST_WAITING:
            raise TooMany("too many attempts at once; try again in a moment")
        _waiting[who] += 1
        _turn.wait_for(lambda: who not in _trying)
        _waiting[who] -= 1
        if not _waiting[who]:
            del _waiting[who]
        _trying.add(who)
    try:
        if cache.get(f"misses:{who}", 0) >= most_misses:
            raise TooMany("too many wrong passwords; try again in a minute")
        yield
    finally:
        with _turn:
            _trying.remove(who)
            _turn.notify_all()


def note_miss(who: str) -> None:
    """Call it during one's turn. The count is forgotten a minute after the last miss."""
    cache.set(f"misses:{who}", cache.get(f"misses:{who}", 0) + 1, 60)


def require_password(caller: Caller, password: str, field: str) -> None:
    """Require the password again, for an action that a browser left open must not be enough for."""
    who = caller.account.subject
    with turn(who, MISSES_BY_SESSION):
        if not caller.account.check_password(password):
            note_miss(who)
            caller.record("signin.failed", severity="warning", detail={"why": "wrong password, while signed in"})
            raise Invalid("the current password is wrong", field=field)
