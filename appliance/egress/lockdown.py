"""The switch that denies all egress."""

from typing import Any

from django.utils import timezone

from appliance import schemas
from appliance.access import containment
from appliance.access.callers import Caller, guarded
from appliance.egress import grants
from appliance.store import generation
from appliance.store.models import Setting
from appliance.store.transactions import write_lock

_SUBJECT = "site:lockdown"


def state() -> dict[str, Any]:
    return {"on": bool(found := grants.lockdown()), "by": "", "why": "", "at": None, **found}


@guarded
def switch(caller: Caller, on: bool, why: str = "") -> dict[str, Any]:
    """Begin or lift the lockdown, and return its state. That has a `notice` if it was so already."""
    caller.require("work.contain")
    schemas.validate(why, schemas.DESCRIPTION, "why")
    notice = ""
    with write_lock(urgent=on):
        first = grants.lockdown()
        if on and first:
            repeated = containment.repeat(caller, "lockdown.set", "alert", _SUBJECT, why, first)
            notice = f"the site was locked down already, {repeated}"
        elif on or first:
            Setting.write("lockdown", {"by": caller.name, "why": why, "at": timezone.now().isoformat()} if on else {})
            kind, severity = ("lockdown.set", "alert") if on else ("lockdown.lifted", "warning")
            caller.record(kind, severity=severity, subject=_SUBJECT, detail={"why": why})
            generation.advance()
        else:
            notice = "there was no lockdown"
        return {**state(), "notice": notice}
