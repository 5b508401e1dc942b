"""What tasks and sandboxes have in common for a caller: seeing them, waiting for them, and ending them."""

import time
from collections.abc import Callable, Iterator

from django.db.models import QuerySet

from appliance.access.callers import Caller, service
from appliance.errors import NotFound, Unauthenticated
from appliance.sandboxes import transitions
from appliance.sandboxes.models import Kind, Sandbox
from appliance.sandboxes.states import UNFINISHED, State
from appliance.store import bells

LONGEST_WAIT = 60
RECHECK_SECONDS = 2  # In case a bell is lost.


def visible(caller: Caller, kind: str | None = None) -> QuerySet[Sandbox]:
    """The one place that decides who sees which work."""
    found = Sandbox.objects.filter(kind=kind) if kind else Sandbox.objects.all()
    return found if caller.can("work.view_all", "audit.view") else found.filter(owner=caller.account.pk or 0)


def search(caller: Caller, kind: str, *, state: str = "", owner: str = "", profile: str = "") -> QuerySet[Sandbox]:
    filters = {"state": state, "owner_name": owner, "profile": profile}
    return visible(caller, kind).filter(**{name: value for name, value in filters.items() if value})


def get(caller: Caller, kind: str | None, id: str) -> Sandbox:
    return _one(visible(caller, kind), kind, id)


def _one(among: QuerySet[Sandbox], kind: str | None, id: str) -> Sandbox:
    try:
        return among.get(id=id)
    except Sandbox.DoesNotExist:
        raise NotFound(f'there is no {kind or "task or sandbox"} "{id[:100]}"') from None


def owns(caller: Caller, sandbox: Sandbox) -> bool:
    return sandbox.owner_id is not None and sandbox.owner_id == caller.account.pk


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
            if not caller.still_valid():
                raise Unauthenticated("the token or its account is no longer valid")


def wait_until(caller: Caller, kind: str, id: str, reached: Callable[[Sandbox], bool], seconds: float) -> Sandbox:
    """The sandbox once it is final or `reached` holds, or as it is after `seconds`."""
    for sandbox in watch(caller, kind, id, seconds):
        if sandbox.is_final or reached(sandbox):
            break
    return sandbox


@service
def end(caller: Caller, kind: str, id: str, why: str = "") -> Sandbox:
    """Cancel a task or destroy a sandbox. For one that has ended already, this does nothing."""
    sandbox = _one(Sandbox.objects.filter(kind=kind), kind, id) if caller.can("work.contain") else get(caller, kind, id)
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
