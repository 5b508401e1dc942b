"""Counters that move whenever something changes what a running sandbox may do. Advance them in that transaction."""

from django.db import transaction

from appliance.store import notifications
from appliance.store.models import Setting

CONFIGURATION, GRANTS = "generation", "grants"


def current() -> int:
    """Of the configuration."""
    return int(Setting.read(CONFIGURATION, 0))


def advance() -> None:
    _advance(CONFIGURATION, "gateway", "worker", "web")


def advance_grants() -> None:
    """A sandbox has gained or lost its egress, which concerns only the gateway."""
    _advance(GRANTS, "gateway")


def of_egress() -> int:
    """Moves with either counter."""
    return sum(Setting.objects.filter(name__in=(CONFIGURATION, GRANTS)).values_list("value", flat=True))


def _advance(name: str, *processes: str) -> None:
    Setting.write(name, Setting.read(name, 0) + 1)
    transaction.on_commit(lambda: notifications.notify("generation", *processes))
