"""Sends the trail to a SIEM from a stored cursor, which moves only once the receiver has taken a batch."""

import logging
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from appliance.audit import chain, form, syslog, verification
from appliance.store.models import Setting
from appliance.store.transactions import write_lock

log = logging.getLogger(__name__)

SCHEMA: dict[str, Any] = {
    "type": "object",
    "description": "Where events are forwarded by syslog. Empty: nowhere.",
    "additionalProperties": False,
    "properties": {
        "host": {"type": "string", "minLength": 1, "maxLength": 253, "pattern": "^[A-Za-z0-9_.:-]+$"},
        "port": {"type": "integer", "minimum": 1, "maximum": 65535, "description": "6514 with TLS, else 514."},
        "tls": {"type": "boolean", "default": True},
        "ca": {
            "type": "string",
            "maxLength": 65536,
            "description": "PEM text, trusted in place of the system's roots.",
        },
    },
    "dependentRequired": {"port": ["host"], "tls": ["host"], "ca": ["host"]},
}
BATCH = 20_000  # Each batch costs a connection and a pause, and is sent again if it fails.
SECONDS_PER_CALL = 5
_STATE = "siem.state"


@dataclass(frozen=True)
class Status:
    sent_through: int = 0
    error: str = ""
    since: str = ""  # When the last batch went, or when the error began.


def destination() -> syslog.Destination | None:
    setting = Setting.read("siem") or {}
    if not setting.get("host"):
        return None
    tls = bool(setting.get("tls", True))
    return syslog.Destination(
        setting["host"], setting.get("port") or (6514 if tls else 514), tls, setting.get("ca", "")
    )


def status() -> Status:
    return Status(**Setting.read(_STATE, {}))


def backlog() -> int:
    """Count the events that have yet to be sent to the SIEM."""
    return max(chain.head() - max(status().sent_through, verification.ledger().start()), 0) if destination() else 0


def forward() -> int:
    """Send what is new, for a few seconds at most, and return how many. A failure is kept in `status`."""
    sent, deadline = 0, time.monotonic() + SECONDS_PER_CALL
    newest = chain.head()
    while (receiver := destination()) and time.monotonic() < deadline:
        state = status()
        after = max(state.sent_through, verification.ledger().start())
        through = min(after + BATCH, newest)
        if through <= after:
            break
        now = datetime.now(UTC).isoformat(timespec="seconds")
        try:
            syslog.deliver(receiver, _pieces(after, through))
        except (OSError, ValueError) as error:
            why = f"{receiver.host}:{receiver.port}: {getattr(error, 'strerror', None) or error}"
            if why != state.error:
                log.warning("cannot forward events to %s", why)
                _remember(replace(state, error=why, since=state.since if state.error else now))
            break
        _remember(Status(through, "", now))
        sent += through - after
    return sent


def _pieces(after: int, through: int) -> Iterator[bytes]:
    frames = (syslog.frame(form.to_document(row)) for row in chain.rows(after, through))
    while piece := b"".join(islice(frames, 100)):
        yield piece


def _remember(state: Status) -> None:
    with write_lock():
        Setting.write(_STATE, asdict(state))
