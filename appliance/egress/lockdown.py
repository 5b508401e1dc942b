"""The switch that denies all egress."""

from typing import Any

from django.utils import timezone

from appliance import schemas
from appliance.access.callers import Caller, service
from appliance.egress import grants
from appliance.store import generation
from appliance.store.models import Setting


def state() -> dict[str, Any]:
    return {"on": bool(found := grants.lockdown()), "by": "", "why": "", "at": None, **found}


@service
def switch(caller: Caller, on: bool, why: str = "") -> dict[str, Any]:
    """Begin or lift the lockdown. Asking for the state that already holds changes nothing."""
    caller.require("work.contain")
    schemas.validate(why, schemas.DESCRIPTION, "why")
    if on != bool(grants.lockdown()):
        Setting.write("lockdown", {"by": caller.name, "why": why, "at": timezone.now().isoformat()} if on else {})
        kind, severity = ("lockdown.set", "alert") if on else ("lockdown.lifted", "warning")
        caller.record(kind, severity=severity, subject="site:lockdown", detail={"why": why})
        generation.advance()
    return state()
