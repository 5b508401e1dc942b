"""Moves a sandbox from state to state. Each move is a conditional UPDATE, so of two that race, one wins."""

from typing import Any

from django.db import transaction
from django.utils import timezone

from appliance.audit import chain
from appliance.sandboxes.models import Sandbox
from appliance.sandboxes.states import UNFINISHED, State
from appliance.store import bells, generation

SEVERITIES: dict[str, str] = {State.STOPPED: "warning", State.ERROR: "warning"}


def move(sandbox: Sandbox, **changes: Any) -> bool:
    """Apply `changes` if the row is still as `sandbox` has it."""
    row = Sandbox.objects.filter(pk=sandbox.pk, state=sandbox.state, ending=sandbox.ending, vm_id=sandbox.vm_id)
    with transaction.atomic(savepoint=False):
        if sandbox.is_final or not row.update(**changes):
            return False
        had_egress = sandbox.has_egress
        for name, value in changes.items():
            setattr(sandbox, name, value)
        if sandbox.has_egress != had_egress:
            generation.advance_grants()
        transaction.on_commit(lambda: announce(sandbox))
    return True


def announce(sandbox: Sandbox) -> None:
    bells.ring(sandbox.topic, "web")
    bells.ring("work", "worker")


def record(sandbox: Sandbox, verb: str, **fields: Any) -> None:
    """An event of the sandbox's own life, in its owner's name."""
    chain.record(
        f"{sandbox.kind}.{verb}", actor=sandbox.owner_name, token=sandbox.token_id, **sandbox.event_fields, **fields
    )


def finish(sandbox: Sandbox, state: str, error: str = "", **changes: Any) -> bool:
    """The last move. The worker then removes the VM and any snapshot, which no row names any longer."""
    final = {"state": state, "error": error, "ending": "", "vm_id": "", "snapshot_id": "", "snapshot_mib": 0}
    with transaction.atomic(savepoint=False):
        if not move(sandbox, ended_at=timezone.now(), **final, **changes):
            return False
        detail = {"state": state, "exit_code": sandbox.exit_code, "why": error or None}
        record(sandbox, "ended", severity=SEVERITIES.get(state, "info"), detail=_present(detail))
    return True


def end(sandbox_id: str, state: str, why: str = "") -> bool:
    """End it wherever it stands, and cut its egress now. False if it has ended or is ending already."""
    with transaction.atomic(savepoint=False):
        sandbox = Sandbox.objects.filter(id=sandbox_id, state__in=UNFINISHED, ending="").first()
        if sandbox is None:
            return False
        if sandbox.is_task and sandbox.state == State.RUNNING:
            return move(sandbox, ending=state, error=why)  # The worker collects its results first.
        return finish(sandbox, state, why)


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
