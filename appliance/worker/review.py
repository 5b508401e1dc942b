"""Stops the work that its owner may no longer run. The gateway has cut its egress already, without waiting for this."""

from appliance.access.models import Account
from appliance.audit import chain
from appliance.sandboxes import queries, transitions
from appliance.sandboxes.models import Sandbox
from appliance.sandboxes.states import UNFINISHED, State
from appliance.store import batches
from appliance.store.transactions import write_lock
from appliance.worker.guard import isolated

MOST_IN_A_ROUND = 100  # So that one owner's long queue does not hold up the starts and deadlines of others.


def stop_barred() -> bool:
    """Stop some of that work, running work first, and return whether none is left."""
    unfinished = Sandbox.objects.filter(state__in=UNFINISHED, ending="")
    found = list(unfinished.only("id", "kind", "state", "owner", "profile", "secrets", "image"))
    owners = Account.objects.in_bulk({sandbox.owner_id for sandbox in found if sandbox.owner_id})
    barred = []
    for sandbox in sorted(found, key=lambda one: one.state == State.QUEUED):
        with isolated(sandbox):
            if why := queries.why_not(owners.get(sandbox.owner_id), sandbox):
                barred.append((sandbox, why))
    stopped = 0

    def stop_one(item: tuple[Sandbox, str]) -> None:
        nonlocal stopped
        with isolated(item[0]), write_lock(savepoint=True):
            stopped += stop(item[0], owners.get(item[0].owner_id), item[1])

    for start in range(0, len(barred), MOST_IN_A_ROUND):
        if stopped:
            return False
        batches.write_each(barred[start : start + MOST_IN_A_ROUND], stop_one)
    return True


@write_lock()
def stop(sandbox: Sandbox, owner: Account | None, why: str) -> bool:
    """Stop it by policy. If its owner is suspended, the row and the trail name who did that, and their reason."""
    if not (owner and owner.suspended):
        return transitions.end(sandbox.id, State.STOPPED, why)
    by, reason = owner.suspended_by, owner.suspended_why
    why = f'{owner.kind} "{owner.name}" was suspended by {by}' + (f": {reason}" if reason else "")
    current = transitions.current(sandbox.id)
    if current is None or current.is_final or current.ending:
        return False
    chain.record(f"{sandbox.kind}.stopped", actor=by, severity="warning", **sandbox.event_fields, detail={"why": why})
    return transitions.end(sandbox.id, State.STOPPED, why, ended_by=by, end_reason=reason)
