"""Bounds what one account's calls add to the audit trail, by the setting that also bounds its egress."""

import functools
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from django.db import DatabaseError

from appliance.access.concurrency import RateLimited
from appliance.audit import chain
from appliance.audit_quota import AuditQuota, event_size

_lock = threading.Lock()
_alerts: dict[str, Mapping[str, Any]] = {}


@functools.cache
def _quota() -> AuditQuota:
    return AuditQuota.configured()


def charge(account: str, event: Mapping[str, Any]) -> None:
    """Count an event that `account` has caused."""
    with _lock:
        if alert := _quota().charge(account, event_size(event)):
            _alerts[account] = alert  # Written here, it could be rolled back with the call that caused it.


def require_room(account: str) -> None:
    """Refuse a request before it does anything, if its account is past the bound."""
    with _lock:
        alert, exceeded = _alerts.pop(account, None), _quota().exceeded(account)
    if alert:
        with suppress(DatabaseError):
            chain.append([alert])
    if exceeded:
        raise RateLimited(_quota().why)
