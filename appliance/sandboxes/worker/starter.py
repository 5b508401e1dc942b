"""Takes work from the queue as far as the host and the roles allow, and sets off its start."""

from collections import Counter
from itertools import count

from django.utils import timezone

from appliance.access import bounds
from appliance.access.models import Account
from appliance.errors import Forbidden
from appliance.machines.model import BOUNDS
from appliance.sandboxes import host, transitions, work
from appliance.sandboxes.models import Sandbox, new_id
from appliance.sandboxes.states import State
from appliance.sandboxes.worker import admission, steps
from appliance.sandboxes.worker.pool import pool

SLOW_START_SECONDS = 10  # One that takes longer, as with large files, no longer keeps others from starting.
SOON_SECONDS = 600


def most_starting() -> int:
    """Slow starts included. One owner has at most a quarter of them."""
    return 4 * host.starting_limit()


class Starter:
    def __init__(self) -> None:
        self._last_served: dict[str, int] = {}
        self._turns = count(1)

    def admit(self, active: list[Sandbox], runtime: str) -> bool:
        """Start what fits, adding it to `active`. Returns whether nothing was queued."""
        starting = [sandbox for sandbox in active if sandbox.state == State.STARTING]
        limits, at_once = host.limits(), host.starting_limit()
        quick = sum(not _is_slow(sandbox) for sandbox in starting)
        slots = min(at_once - quick, most_starting() - len(starting), limits["concurrent"] - len(active))
        if slots <= 0:
            return False
        rows = Sandbox.objects.filter(state=State.QUEUED).order_by("number")
        queued = [
            admission.Work(id, owner, memory_mib + host.VM_OVERHEAD_MIB, False)
            for id, owner, memory_mib in rows.values_list("id", "owner_name", "memory_mib")
        ]
        if not queued or host.lack_of_room():
            return not queued

        owners = {one.name: one for one in Account.objects.filter(name__in={one.owner for one in queued})}
        past_starting = Counter(sandbox.owner_name for sandbox in active if sandbox.state != State.STARTING)
        for chosen in admission.choose(
            [one for one in queued if one.owner in owners and not steps.is_busy(one.id)],
            [_holding(sandbox) for sandbox in active],
            concurrency={
                name: min(bounds.limit(one.role, "concurrent", limits) or 0, past_starting[name] + at_once)
                for name, one in owners.items()
            },
            last_served=self._last_served,
            memory_mib=host.memory_budget_mib(),
            slots=slots,
        ):
            sandbox, owner = Sandbox.objects.get(id=chosen.id), owners[chosen.owner]
            if why := _why_not(owner if owner.pk == sandbox.owner_id else None, sandbox, limits):
                transitions.end(sandbox.id, State.STOPPED, why)
            elif sandbox.state == State.QUEUED and _claim(sandbox, runtime):
                self._last_served[chosen.owner] = next(self._turns)
                active.append(sandbox)
        return False


def _is_slow(sandbox: Sandbox) -> bool:
    return not sandbox.claimed_at or abs((timezone.now() - sandbox.claimed_at).total_seconds()) > SLOW_START_SECONDS


def _holding(sandbox: Sandbox) -> admission.Work:
    left = (sandbox.deadline - timezone.now()).total_seconds() if sandbox.deadline else sandbox.timeout
    ends_soon = sandbox.is_task and left <= SOON_SECONDS
    return admission.Work(sandbox.id, sandbox.owner_name, sandbox.memory_mib + host.VM_OVERHEAD_MIB, ends_soon)


def _why_not(owner: Account | None, sandbox: Sandbox, limits: dict[str, int]) -> str:
    """The role may have shrunk while the work waited."""
    try:
        for name in ("timeout", *BOUNDS) if owner else ():
            bounds.check(owner.role, name, getattr(sandbox, name), limits)  # type: ignore[union-attr]
    except Forbidden as error:
        return str(error)
    return work.why_not(owner, sandbox)


def _claim(sandbox: Sandbox, runtime: str) -> bool:
    spare = None if sandbox.snapshot_id else pool.claim(sandbox.shape)
    claimed = transitions.move(
        sandbox,
        state=State.STARTING,
        vm_id=spare or new_id(),
        start_kind="pool" if spare else "",
        runtime=runtime,
        attempts=sandbox.attempts + 1,
        claimed_at=timezone.now(),
    )
    if claimed:
        steps.dispatch(steps.provision_sandbox, sandbox.id)
    return claimed
