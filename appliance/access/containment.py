"""What happens when somebody orders a suspension or a lockdown that is in force already."""

from collections.abc import Mapping
from datetime import datetime

from appliance.access.callers import Caller


def repeat(caller: Caller, kind: str, severity: str, subject: str, why: str, first: Mapping[str, str]) -> str:
    """Record the order, and say who was first. `first` has the `by`, `why` and `at` of the order in force."""
    said = f"by {first['by']} at {datetime.fromisoformat(first['at']):%Y-%m-%d %H:%M} UTC"
    said += f": {first['why']}" if first["why"] else ""
    if (caller.name, why) == (first["by"], first["why"]):  # The same order, sent twice.
        return said
    caller.record(kind, severity=severity, subject=subject, detail={"why": why, "first": dict(first)})
    return f"{said}; your {'reason' if why else 'order'} is recorded too"
