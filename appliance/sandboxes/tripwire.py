"""Stores the destinations that count towards each sandbox's tripwire, so that the count outlasts the gateway."""

from collections.abc import Sequence

from appliance.audit import batches
from appliance.sandboxes import inheritance
from appliance.sandboxes.models import DeniedDestination
from appliance.store.transactions import snapshot, write_lock

_BATCH = 500


def destinations(sandbox: str) -> frozenset[tuple[str, int]]:
    return frozenset(DeniedDestination.objects.filter(sandbox=sandbox).values_list("host", "port"))


def store(denied: Sequence[tuple[str, str, int]]) -> None:
    """Store denials, each a sandbox's id, a host and a port. Storing one twice does no harm."""
    rows = [DeniedDestination(sandbox=sandbox, host=host, port=port) for sandbox, host, port in denied]
    for at in range(0, len(rows), _BATCH):
        with write_lock(urgent=True):
            DeniedDestination.objects.bulk_create(rows[at : at + _BATCH])


def prune() -> None:
    """Delete the destinations of sandboxes that have ended and of snapshots that are gone."""
    with snapshot():
        counted = set(DeniedDestination.objects.values_list("sandbox", flat=True).distinct())
        ended = counted.difference(inheritance.holders())
    for sandbox in ended:
        batches.delete(DeniedDestination.objects.filter(sandbox=sandbox))
