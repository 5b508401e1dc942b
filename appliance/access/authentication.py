"""Turns a token into a caller, whichever interface it came by, and holds each token to its rate."""

import hashlib
import math
import re
import threading
import time
from collections.abc import Hashable
from contextlib import nullcontext, suppress
from datetime import timedelta

from django.db import DatabaseError
from django.utils import timezone

from appliance.access import concurrency, trail_quota
from appliance.access.callers import Caller
from appliance.access.concurrency import RateLimited
from appliance.access.models import Token
from appliance.audit import chain
from appliance.environment import host_settings
from appliance.errors import Forbidden, Unauthenticated
from appliance.store.transactions import waiting_at_most, write_lock

PREFIX = "fh_"
# E2B SDKs up to 2.45 insist on their own prefix, so a token is also accepted with that one.
_TOKEN = re.compile(rf"(?:{PREFIX}|e2b_)([0-9a-f]{{64}})")
_MINUTE = 60


class Buckets:
    """A bucket for each key, which holds a minute's allowance and refills evenly."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._levels: dict[Hashable, tuple[float, float]] = {}
        self._swept = 0.0

    def take(self, key: Hashable, per_minute: int, now: float) -> float:
        """Take one and return 0, or return the seconds until there is one."""
        with self._lock:
            if now - self._swept > _MINUTE:
                self._levels = {key: seen for key, seen in self._levels.items() if now - seen[1] < _MINUTE}
                self._swept = now
            level, then = self._levels.get(key, (per_minute, now))
            level = min(per_minute, level + (now - then) * per_minute / _MINUTE)
            self._levels[key] = (level - 1 if level >= 1 else level, now)
            return 0 if level >= 1 else (1 - level) * _MINUTE / per_minute


_buckets = Buckets()
# A burst cannot be queued by account before its tokens are known. It waits here, so that a lockdown can overtake it.
_lookup = threading.Lock()


def host_rate() -> int:
    return max(host_settings.REQUESTS_PER_MINUTE, 1)


def digest(digits: str) -> str:
    return hashlib.sha256(digits.encode()).hexdigest()


def authenticate(text: str, source: str = "") -> Caller:
    """Raises Unauthenticated, RateLimited (with `retry_after`), or Forbidden for a suspended or deactivated account."""
    return admit(find(text), source)


def find(text: str) -> Token | None:
    match = _TOKEN.fullmatch(text.strip())
    with nullcontext() if concurrency.is_urgent() else _lookup:
        return Token.objects.select_related("account__role").filter(digest=digest(match[1])).first() if match else None


def admit(token: Token | None, source: str = "") -> Caller:
    """The rest of `authenticate`, for an interface that has proof of the token other than its text."""
    caller, token = identify(token, source)
    throttle(caller)
    accept(caller, token)
    return caller


def identify(token: Token | None, source: str) -> tuple[Caller, Token]:
    """Wait for the account's turn, and return the caller with its token as that is then."""
    # Whoever holds a dead token queues with the strangers, and so cannot hold up the account that it belonged to.
    if concurrency.enter(token.account.name if token and token.state == "active" else "") and token:
        token = Token.objects.select_related("account__role").filter(id=token.id).first()  # As it is after the wait.
    if not token or token.state != "active":
        why = f"the token is {token.state}" if token else "the token is not known here"
        _note_failure(token, source, why)
        raise Unauthenticated(why)
    return Caller(token.account, token.id, source), token


def accept(caller: Caller, token: Token) -> None:
    """Refuse a suspended or deactivated account, or else note that the token was used."""
    if caller.account.barred:
        refusal = Forbidden(caller.account.barred)
        caller.record_refusal(refusal, "authenticate")
        raise refusal
    _note_use(token)


def admit_session(caller: Caller) -> None:
    """Hold somebody who is signed in to the console to the same share of the appliance as a token's holder."""
    if concurrency.enter(caller.name):
        caller.confirm()
    _require_room(caller)


def _require_room(caller: Caller) -> None:
    if not (concurrency.is_urgent() and caller.can("work.contain", "access.manage")):
        trail_quota.require_room(caller.name)


def throttle(caller: Caller) -> None:
    """Count one request against the caller's token, and check its account's share of the audit trail."""
    rate = caller.role.limits.get("requests_per_minute") or host_rate()
    if wait := _buckets.take(caller.token_id or caller.name, rate, time.monotonic()):
        seconds = math.ceil(wait)
        error = RateLimited(f"this token is over its limit of {rate} requests_per_minute; try again in {seconds} s")
        error.retry_after = seconds
        if _at_most(1, "limited", caller.token_id):
            with suppress(DatabaseError):
                caller.record("access.refused", severity="warning", detail={"action": "request", "why": str(error)})
        raise error
    _require_room(caller)


def _at_most(per_minute: int, *key: str) -> bool:
    return not _buckets.take(key, per_minute, time.monotonic())


def _note_use(token: Token) -> None:
    now = timezone.now()
    stale = not token.last_used_at or abs(now - token.last_used_at) > timedelta(seconds=_MINUTE)
    if stale and _at_most(1, "used", token.id):
        # Neither a full disk nor a stuck writer may keep an admin from reading.
        with suppress(DatabaseError), waiting_at_most(1), write_lock():
            Token.objects.filter(id=token.id).update(last_used_at=now)


def _note_failure(token: Token | None, source: str, why: str) -> None:
    # Anyone on the network can get this far, so strangers are not let fill the trail.
    if _at_most(1, "failed", token.id if token else "", source) and (token or _at_most(60, "strangers")):
        with suppress(DatabaseError):
            chain.record(
                "token.refused",
                severity="warning",
                actor=token and token.account.name,
                token=token and token.id,
                source=source,
                detail={"why": why},
            )
