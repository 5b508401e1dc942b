"""The life of a long-lived sandbox, as its owner steers it. Each call only records a wish, which the worker fulfils.

`settled` waits for that. To destroy a sandbox, see `work.end`.
"""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from django.db import transaction
from django.utils import timezone

from appliance import schemas
from appliance.access import bounds
from appliance.access.callers import Caller, service
from appliance.egress import grants
from appliance.errors import Conflict, Forbidden
from appliance.machines.model import BOUNDS
from appliance.sandboxes import host, requests, transitions, work
from appliance.sandboxes.models import Kind, Sandbox, new_id
from appliance.sandboxes.states import ACTIVE, UNFINISHED, State

FORK_COUNT = schemas.integer(1, 64)
INHERITED = (
    *("image", "image_digest", "image_config", "profile", "narrowing", "secrets", "placeholder_seed"),
    *("env", "labels", "on_timeout", *BOUNDS),
)


@service
def create(caller: Caller, request: Mapping[str, Any]) -> Sandbox:
    caller.require("sandboxes.create")
    schemas.validate(request, requests.SANDBOX)
    sandbox = requests.build(caller, Kind.SANDBOX, request)
    sandbox.on_timeout = request.get("on_timeout", "destroy")
    _require_place(caller)
    _queue(caller, sandbox, "sandbox.created")
    return sandbox


def settled(caller: Caller, id: str, seconds: float = work.LONGEST_WAIT) -> Sandbox:
    """The sandbox once it is running, paused or final, or as it is after `seconds`. `error` says what went wrong."""
    return work.wait_until(caller, Kind.SANDBOX, id, lambda one: one.state in (State.RUNNING, State.PAUSED), seconds)


def own(caller: Caller, id: str, *states: str) -> Sandbox:
    """The caller's own sandbox, in one of `states`. Whoever works in it has its secrets, so no role opens another's."""
    sandbox = work.get(caller, Kind.SANDBOX, id)
    if not work.owns(caller, sandbox):
        raise Forbidden(f'sandbox {id} belongs to "{sandbox.owner_name}", and only its owner can work with it')
    if why := work.why_not(caller.account, sandbox):
        raise Forbidden(why)
    if states and sandbox.state not in states:
        cause = f" ({sandbox.error})" if sandbox.error else ""
        raise Conflict(f"sandbox {id} is {sandbox.state}{cause}, not {' or '.join(states)}")
    return sandbox


@service
def extend(caller: Caller, id: str, timeout: int) -> Sandbox:
    """Set the deadline to `timeout` seconds from now. The role's limit is on the whole time since it began to run."""
    schemas.validate(timeout, requests.TIMEOUT, "timeout")
    sandbox = own(caller, id, State.RUNNING)
    now = timezone.now()
    age = max(int((now - (sandbox.started_at or now)).total_seconds()), 0)
    try:
        bounds.check(caller.role, "timeout", age + timeout, host.limits())
    except Forbidden as error:
        raise Forbidden(f"{error}, counting the {age} s that the sandbox has run", field="timeout") from None
    transitions.move(sandbox, deadline=now + timedelta(seconds=timeout), timeout=age + timeout)
    caller.record("sandbox.extended", **sandbox.event_fields, deadline=sandbox.deadline)
    return sandbox


@service
def pause(caller: Caller, id: str) -> Sandbox:
    sandbox = own(caller, id, State.RUNNING, State.PAUSING)
    if sandbox.state == State.RUNNING:
        host.require_room(sandbox.memory_mib * host.MIB)
        bounds.check(caller.role, "paused_mib", paused_mib(sandbox) + sandbox.memory_mib, host.limits())
        caller.record("sandbox.pausing", **sandbox.event_fields)
        begin_pause(sandbox)
    return sandbox


def begin_pause(sandbox: Sandbox) -> None:
    """Until the snapshot's size is known, its memory stands in for it."""
    transitions.move(sandbox, state=State.PAUSING, snapshot_id=new_id(), snapshot_mib=sandbox.memory_mib, error="")


def paused_mib(beside: Sandbox) -> int:
    """The disk that its owner's other paused sandboxes take."""
    rows = Sandbox.objects.filter(state__in=UNFINISHED).values_list("pk", "owner", "snapshot_mib")
    return sum(size for pk, owner, size in rows if owner == beside.owner_id and pk != beside.pk)


@service
def resume(caller: Caller, id: str, timeout: int | None = None) -> Sandbox:
    sandbox = own(caller, id, State.PAUSED)
    timeout = _recheck(caller, sandbox, timeout)
    _require_place(caller)
    caller.record("sandbox.resuming", **sandbox.event_fields, timeout=timeout)
    afresh = {"attempts": 0, "interruptions": 0, "error": ""}
    transitions.move(sandbox, state=State.QUEUED, timeout=timeout, token_id=caller.token_id, **afresh)
    return sandbox


@service
def fork(caller: Caller, id: str, count: int = 1, timeout: int | None = None) -> list[Sandbox]:
    """Copies of a running or paused sandbox. A running one is copied as it is when the first copy starts."""
    schemas.validate(count, FORK_COUNT, "count")
    parent = own(caller, id, State.RUNNING, State.PAUSED)
    fields = {
        **{name: getattr(parent, name) for name in INHERITED},
        "timeout": _recheck(caller, parent, timeout),
        "snapshot_id": parent.snapshot_id or new_id(),
        "owner_name": caller.name,
        "token_id": caller.token_id,
    }
    _require_place(caller, count)
    copies = [Sandbox(kind=Kind.SANDBOX, owner=caller.account, parent=parent.id, **fields) for _ in range(count)]
    caller.record("sandbox.forked", **parent.event_fields, copies=[copy.id for copy in copies])
    for copy in copies:
        _queue(caller, copy, "sandbox.created", parent=parent.id)
    return copies


def _recheck(caller: Caller, sandbox: Sandbox, timeout: int | None) -> int:
    """Hold a saved sandbox to the role as it is now, and return its timeout."""
    if timeout is not None:
        schemas.validate(timeout, requests.TIMEOUT, "timeout")
    asked = {name: getattr(sandbox, name) for name in ("image", "profile", "secrets", *BOUNDS)}
    resolved = bounds.resolve(caller, {**asked, "timeout": timeout}, host.limits())
    grants.check(sandbox.profile, sandbox.secrets)
    return resolved["timeout"]


def _require_place(caller: Caller, count: int = 1) -> None:
    """Sandboxes hold their places for long, so one beyond the role's concurrency is refused rather than queued."""
    host.require_open()
    held = work.count_own(caller, Kind.SANDBOX, State.QUEUED, *ACTIVE)
    bounds.check(caller.role, "concurrent", held + count, host.limits())


def _queue(caller: Caller, sandbox: Sandbox, kind: str, **detail: Any) -> None:
    sandbox.save()
    caller.record(kind, **sandbox.event_fields, detail={**requests.summary(sandbox), **detail})
    transaction.on_commit(lambda: transitions.announce(sandbox))
