"""What tasks and sandboxes have in common for a caller: seeing them, waiting for them, and ending them."""

import time
from collections.abc import Callable, Iterator

from django.db.models import QuerySet

from appliance.access import bounds
from appliance.access.callers import Caller, service
from appliance.access.models import Account
from appliance.errors import NotFound
from appliance.sandboxes import transitions
from appliance.sandboxes.models import Kind, Sandbox
from appliance.sandboxes.states import UNFINISHED, State
from appliance.store import bells

LONGEST_WAIT = 60
PERMISSIONS: dict[str, str] = {Kind.TASK: "tasks.submit", Kind.SANDBOX: "sandboxes.create"}
RECHECK_SECONDS = 2  # In case a bell is lost.


def visible(caller: Caller, kind: str | None = None) -> QuerySet[Sandbox]:
    """The one place that decides who sees which work."""
    found = Sandbox.objects.filter(kind=kind) if kind else Sandbox.objects.all()
    return found if caller.can("work.view_all", "audit.view") else found.filter(owner=caller.account.pk or 0)


def search(caller: Caller, kind: str, *, state: str = "", owner: str = "", profile: str = "") -> QuerySet[Sandbox]:
    filters = {"state": state, "owner_name": owner, "profile": profile}
    found = visible(caller, kind).filter(**{name: value for name, value in filters.items() if value})
    return found.defer("artifacts", "env", "image_config")


def get(caller: Caller, kind: str | None, id: str) -> Sandbox:
    try:
        return visible(caller, kind).get(id=id)
    except Sandbox.DoesNotExist:
        raise NotFound(f'there is no {kind or "task or sandbox"} "{id[:100]}"') from None


def owns(caller: Caller, sandbox: Sandbox) -> bool:
    return sandbox.owner_id is not None and sandbox.owner_id == caller.account.pk


def count_own(caller: Caller, kind: str, *states: str) -> int:
    # Counted here, so that the database takes the index of states and not that of the owner's whole history.
    rows = Sandbox.objects.filter(state__in=states).values_list("owner", "kind")
    return list(rows).count((caller.account.pk, kind))


def why_not(owner: Account | None, sandbox: Sandbox) -> str:
    """Why its owner (None if deleted) may no longer have this work, or nothing."""
    why = bounds.why_not(owner, sandbox.profile, sandbox.secrets, sandbox.image)
    if owner and not why and PERMISSIONS[sandbox.kind] not in owner.role.permissions:
        return f'role "{owner.role.name}" lacks the permission {PERMISSIONS[sandbox.kind]}'
    return why


def watch(caller: Caller, kind: str, id: str, seconds: float) -> Iterator[Sandbox]:
    """The sandbox now, and again each time that it or its output may have changed, for `seconds`."""
    deadline = time.monotonic() + seconds
    with bells.watching(f"sandbox:{id}", "generation") as wait:
        while True:
            yield get(caller, kind, id)
            left = deadline - time.monotonic()
            if left <= 0:
                return
            wait(min(left, RECHECK_SECONDS))
            caller.confirm()


def wait_until(caller: Caller, kind: str, id: str, reached: Callable[[Sandbox], bool], seconds: float) -> Sandbox:
    """The sandbox once it is final or `reached` holds, or as it is after `seconds`."""
    for sandbox in watch(caller, kind, id, seconds):
        if sandbox.is_final or reached(sandbox):
            break
    return sandbox


@service
def end(caller: Caller, kind: str, id: str, why: str = "") -> Sandbox:
    """Cancel a task or destroy a sandbox. For one that has ended already, this does nothing."""
    sandbox = get(caller, kind, id)
    if not owns(caller, sandbox):
        caller.require("work.contain")
    if not sandbox.is_final and not sandbox.ending:
        state = State.CANCELLED if kind == Kind.TASK else State.DESTROYED
        caller.record(f"{kind}.{state}", **sandbox.event_fields, detail={"why": why} if why else {})
        transitions.end(id, state, f"{state} by {caller.name}" + (f": {why}" if why else ""))
        sandbox.refresh_from_db()
    return sandbox


def uses(kind: str, name: str) -> Iterator[str]:
    """The unfinished work that uses a profile, a secret or an image."""
    if kind not in ("profile", "secret", "image"):
        return
    for sandbox in Sandbox.objects.filter(state__in=UNFINISHED).only("id", "kind", "profile", "secrets", "image"):
        if name in (sandbox.secrets if kind == "secret" else [getattr(sandbox, kind)]):
            yield str(sandbox)
