"""For the page of a profile, a secret or an image: who may use it, and what has happened to it."""

from typing import Any

from django.db.models import Count

from appliance.access import trail
from appliance.access.callers import Caller
from appliance.access.models import Role
from appliance.audit.models import Event

HISTORY = 10


def roles_with(kind: str, name: str) -> list[Any]:
    """Each has `members`, the number of its agents and users."""
    roles = Role.objects.annotate(members=Count("accounts")).order_by("name")
    return [role for role in roles if role.may_use(kind, name)]


def history(caller: Caller, subject: str) -> list[Event] | None:
    """None for a caller who may not see it."""
    return trail.history(caller, subject, HISTORY) if caller.can("audit.view", "config.view") else None
