"""Folds new events into the small tables behind the charts and the inbox, away from the gateway's path."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any

from django.db import OperationalError, connection, transaction

from appliance.audit import chain, form
from appliance.audit.models import Denial, DeniedHour, Hour, Span, Traffic
from appliance.store.models import Setting

STEP = 5000
MOST_NAMES = 20
# No change to a profile answers these.
NOT_FOR_THE_INBOX = ("lockdown", "limit", "unavailable")

_POSITION = "audit.tallied"
_TIMES = """SELECT id / %s, CAST(MIN(time) AS TEXT), CAST(MAX(time) AS TEXT) FROM audit_event
    WHERE id > %s AND id <= %s GROUP BY 1"""
_REQUESTS = """SELECT SUBSTR(time, 1, 13), actor, profile, scheme, host, port, verdict, rule, secrets, muted,
    SUM("count"), CAST(MIN(time) AS TEXT), CAST(MAX(time) AS TEXT), MAX(id) FROM audit_event
    WHERE id > %s AND id <= %s AND kind = 'egress.request' GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9, 10"""
_DENIALS = """SELECT profile, scheme, host, port, actor, reason, method, path, detail, "count", time, id
    FROM audit_event WHERE id > %s AND id <= %s AND kind = 'egress.request' AND verdict = 'denied'
    AND NOT muted AND host <> '' ORDER BY id"""
_MERGES = {
    "sum": "{old} + {new}",
    "least": "CASE WHEN {new} < {old} THEN {new} ELSE {old} END",
    "most": "CASE WHEN {new} > {old} THEN {new} ELSE {old} END",
}


def position() -> int:
    """The id up to which events are in the tallies."""
    return int(Setting.read(_POSITION, 0))


def catch_up(steps: int = 200) -> None:
    """Fold what is new, in short transactions. Any number of processes may do so at once."""
    newest = chain.head()
    for _ in range(steps):
        after = position()
        if after >= newest:
            return
        _fold(after, min(after + STEP, newest))


def try_to_catch_up() -> None:
    """For a reader: do a little of the worker's job, so as to be current; a stale answer is better than none."""
    with suppress(OperationalError):
        catch_up(steps=2)


def is_nearly_current() -> bool:
    return chain.head() - position() < STEP


def totals() -> dict[str, int]:
    """Requests by verdict, since the appliance was installed."""
    return {"allowed": 0, "denied": 0, **Setting.read("audit.totals", {})}


def forget_before(moment: datetime) -> None:
    for old in (
        Hour.objects.filter(start__lt=moment),
        DeniedHour.objects.filter(start__lt=moment),
        Traffic.objects.filter(last__lt=moment),
        Denial.objects.filter(last__lt=moment),
    ):
        while ids := list(old.values_list("pk", flat=True)[:900]):
            with transaction.atomic():
                old.filter(pk__in=ids).delete()


def key(*parts: Any) -> str:
    return sha256("\0".join(map(str, parts)).encode()).hexdigest()[:32]


def _fold(after: int, through: int) -> None:
    spans = _select(_TIMES, Span.SIZE, after, through)
    denials = _select(_DENIALS, after, through)
    hours: list[tuple[Any, ...]] = []
    denied_hours, traffic = [], []
    for hour, *who, muted, count, first, last, last_id in _select(_REQUESTS, after, through):
        start, host, denied = f"{hour}:00:00", who[3], who[5] == "denied"
        hours.append((start, 0 if denied else count, count if denied else 0))
        traffic.append((key(*who), *who, count, first, last, last_id))
        if denied and host and not muted:
            denied_hours.append((key(start, host), start, host, count))

    with transaction.atomic():
        if position() != after:
            return
        Setting.write(_POSITION, through)
        _upsert("span", "block", spans, first="least", last="most")
        if not hours:
            return
        _upsert("hour", "start", hours, allowed="sum", denied="sum")
        _upsert("deniedhour", "key start host", denied_hours, count="sum")
        columns = "key actor profile scheme host port verdict rule secrets"
        _upsert("traffic", columns, traffic, count="sum", first="least", last="most", last_id="most")
        _fold_denials(denials)
        total = Counter(totals())
        total.update(allowed=sum(row[1] for row in hours), denied=sum(row[2] for row in hours))
        Setting.write("audit.totals", dict(total))


def _select(query: str, *values: int) -> list[tuple[Any, ...]]:
    with connection.cursor() as cursor:
        cursor.execute(query, values)
        return cursor.fetchall()


def _upsert(table: str, fixed: str, rows: list[tuple[Any, ...]], **merged: str) -> None:
    """Each row has the `fixed` columns, of which the first is unique, and then the `merged` ones."""
    names = [f'"{name}"' for name in (*fixed.split(), *merged)]
    updates = ", ".join(
        f'"{name}" = ' + _MERGES[how].format(old=f'audit_{table}."{name}"', new=f'excluded."{name}"')
        for name, how in merged.items()
    )
    insert = f"INSERT INTO audit_{table} ({', '.join(names)}) VALUES ({', '.join(['%s'] * len(names))})"
    with connection.cursor() as cursor:
        cursor.executemany(f"{insert} ON CONFLICT ({names[0]}) DO UPDATE SET {updates}", rows)


def _fold_denials(rows: list[tuple[Any, ...]]) -> None:
    rows = [row for row in rows if row[5] not in NOT_FOR_THE_INBOX]
    keys = [key(*row[:4]) for row in rows]
    groups = Denial.objects.in_bulk(set(keys), field_name="key")
    for name, (profile, scheme, host, port, actor, reason, method, path, detail, count, time, id) in zip(
        keys, rows, strict=True
    ):
        time = time.replace(tzinfo=UTC) if time else datetime.now(UTC)
        if verb := git_method(detail):  # A rule is for the repository, not for one step of git's protocol.
            method, path = verb, path.rsplit("/", 2 if method == "GET" else 1)[0] or "/"
        if name not in groups:
            groups[name] = Denial(key=name, profile=profile, scheme=scheme, host=host, port=port, first=time)
        group = groups[name]
        group.count += count
        group.last, group.last_id = time, id
        group.agents = _with(group.agents, actor)
        group.reasons = _with(group.reasons, reason)
        if reason == "not_allowed":  # No allow rule answers the others, so they must not widen the suggestion.
            group.methods = _with(group.methods, method)
            group.path = common_path(group.path, path)
    changing = ["count", "last", "last_id", "agents", "reasons", "methods", "path"]
    Denial.objects.bulk_create(groups.values(), update_conflicts=True, update_fields=changing, unique_fields=["id"])


def git_method(stored_detail: str) -> str:
    """GIT-FETCH or GIT-PUSH, where the gateway saw that a request was one."""
    return str(form.decode(stored_detail, dict).get("git") or "") if '"git"' in stored_detail else ""


def _with(names: Iterable[str], name: str) -> list[str]:
    return sorted({*names, name} - {""})[:MOST_NAMES]


def common_path(one: str, other: str) -> str:
    """The whole segments with which both begin. An empty path is one that was never seen, and says nothing."""
    if one == other or not (one and other):
        return one or other
    shared = []
    for mine, theirs in zip(one.split("/"), other.split("/"), strict=False):
        if mine != theirs:
            break
        shared.append(mine)
    return "/".join(shared).rstrip("/") + "/"
