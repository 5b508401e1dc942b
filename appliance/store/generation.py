"""A counter that moves whenever something changes what a running sandbox may do."""

from django.db import transaction

from appliance.store import bells
from appliance.store.models import Setting


def current() -> int:
    return int(Setting.read("generation", 0))


def advance() -> None:
    """Call this inside the transaction that makes the change."""
    Setting.write("generation", current() + 1)
    transaction.on_commit(lambda: bells.ring("generation", "gateway", "worker", "web"))
