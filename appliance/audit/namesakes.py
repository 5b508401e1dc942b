"""Tells an account, a profile or a secret from an earlier one of the same name, since events know only names."""

from collections.abc import Iterable
from typing import NamedTuple

from django.db import connection

from appliance.audit.models import DeletedName

_KINDS = {"agent": "account", "user": "account", "profile": "profile", "secret": "secret"}
# A detail's keys are sorted, so its action comes first, and the rules after it need not be decoded.
_TURNS = """SELECT id, subject, SUBSTR(detail, 12, 7) FROM audit_event
    WHERE id > %s AND id <= %s AND kind = 'config.changed' AND SUBSTR(detail, 12, 7) IN ('created', 'deleted')
    ORDER BY id"""


class Turn(NamedTuple):
    """An event that created or deleted the holder of a name such as `account:ci-bot`."""

    id: int
    name: str
    deleted: bool


def turns(after: int, through: int) -> list[Turn]:
    with connection.cursor() as cursor:
        cursor.execute(_TURNS, [after, through])
        rows = [(id, *subject.partition(":"), action) for id, subject, action in cursor.fetchall()]
    return [
        Turn(id, f"{_KINDS[noun]}:{name}", action == "deleted") for id, noun, _, name, action in rows if noun in _KINDS
    ]


def after_turns(found: list[Turn]) -> dict[str, int]:
    """Return the `reused_at` that these turns leave, for each of their names that has ever been deleted."""
    reused = reused_at(turn.name for turn in found)
    for turn in found:
        if turn.deleted:
            reused.setdefault(turn.name, 0)
        elif turn.name in reused:
            reused[turn.name] = turn.id
    return reused


def reused_at(names: Iterable[str]) -> dict[str, int]:
    return {name: row.reused_at for name, row in DeletedName.objects.in_bulk(set(names)).items()}


def start(kind: str, name: str) -> int:
    """Return the id after which events with this name are its latest holder's, or 0 if it has had only one."""
    return max(reused_at([f"{kind}:{name}"]).values(), default=0)
