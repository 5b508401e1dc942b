"""Answers from the tallies, which stay small however long the trail is. Callers check the role first."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from django.db.models import Exists, Max, Min, OuterRef, QuerySet, Sum, TextField, Value
from django.db.models.functions import Concat

from appliance.audit import form, namesakes, tallies
from appliance.audit.models import DeletedName, DeniedHour, Hour, Traffic

_TOP = 10
_AS_TALLIED = ("profile", "host", "verdict", "rule", "secrets", "count", "first", "last")


@dataclass
class Bucket:
    start: datetime
    allowed: int = 0
    denied: int = 0


@dataclass(frozen=True)
class Reach:
    """One actor's requests to one destination, with one verdict, rule and set of secrets."""

    agent: str
    profile: str
    host: str
    destination: str
    verdict: str
    rule: str
    secrets: list[str]
    count: int
    first: datetime
    last: datetime
    last_event: int
    earlier_agent: bool  # The actor was deleted, and its name is another's.


def requests_over_time(hours: int = 24, step: int = 1, now: datetime | None = None) -> list[Bucket]:
    """Count requests in buckets of `step` hours from midnight UTC, oldest first and up to the present hour."""
    tallies.try_to_catch_up()
    number, width = -(-hours // step), timedelta(hours=step)
    start = _start(hours, step, now)
    buckets = [Bucket(start + width * index) for index in range(number)]
    for hour in Hour.objects.filter(start__gte=start, start__lt=start + width * number):
        bucket = buckets[(hour.start - start) // width]
        bucket.allowed += hour.allowed
        bucket.denied += hour.denied
    return buckets


def top_denied(hours: int = 24, now: datetime | None = None, step: int = 1) -> list[dict[str, Any]]:
    """List the most denied hosts with their counts, highest first. Muted denials are left out."""
    tallies.try_to_catch_up()
    recent = DeniedHour.objects.filter(start__gte=_start(hours, step, now))
    ranked = recent.values_list("host").annotate(total=Sum("count")).order_by("-total", "host")[:_TOP]
    return [{"host": host, "count": count} for host, count in ranked]


def reached(
    agent: str = "", secret: str = "", verdict: str = "", limit: int = 100, before: int | None = None
) -> list[Reach]:
    """List where requests went, latest first. For the next page, pass the last `last_event` as `before`.

    `agent` and `secret` mean the latest of that name.
    """
    tallies.try_to_catch_up()
    rows = Traffic.objects.order_by("-last_id")
    if before is not None:
        rows = rows.filter(last_id__lt=before)
    if agent:
        rows = rows.filter(actor=agent, last_id__gt=namesakes.start("account", agent))
    if verdict:
        rows = rows.filter(verdict=verdict)
    if secret:
        rows = rows.filter(secrets__contains=form.encode(secret), last_id__gt=namesakes.start("secret", secret))
    found = list(rows[:limit])
    reused = namesakes.reused_at(f"account:{row.actor}" for row in found)
    return [
        Reach(
            agent=row.actor,
            destination=form.url(row.scheme, row.host, row.port, ""),
            last_event=row.last_id,
            earlier_agent=row.last_id < reused.get(f"account:{row.actor}", 0),
            **{name: getattr(row, name) for name in _AS_TALLIED},
        )
        for row in found
    ]


def secrets_last_used() -> dict[str, datetime]:
    """Return when each secret was last used, in one query."""
    tallies.try_to_catch_up()
    used = Traffic.objects.filter(verdict="allowed").exclude(secrets="")
    rows = list(used.values_list("secrets").annotate(latest=Max("last"), event=Max("last_id")).order_by("latest"))
    reused = namesakes.reused_at(f"secret:{name}" for names, _, _ in rows for name in names)
    return {name: latest for names, latest, event in rows for name in names if event > reused.get(f"secret:{name}", 0)}


def traffic_under(profiles: list[str]) -> QuerySet[Traffic]:
    """Return the traffic of these profiles, without that of earlier ones of their names."""
    reused = namesakes.reused_at(f"profile:{name}" for name in profiles)
    start = DeletedName.objects.filter(name=Concat(Value("profile:"), OuterRef("profile"), output_field=TextField()))
    rows = Traffic.objects.filter(profile__in=profiles)
    return rows.exclude(Exists(start.filter(reused_at__gt=OuterRef("last_id")))) if any(reused.values()) else rows


def rule_use(profiles: list[str], verdict: str) -> dict[str, datetime]:
    """Return when each rule last led to `verdict` under one of `profiles`."""
    tallies.try_to_catch_up()
    rows = traffic_under(profiles).filter(verdict=verdict).exclude(rule="")
    return dict(rows.values_list("rule").annotate(latest=Max("last")))


def first_request(profiles: list[str]) -> datetime | None:
    return traffic_under(profiles).aggregate(earliest=Min("first"))["earliest"]


def _start(hours: int, step: int, now: datetime | None) -> datetime:
    """Return when the first bucket begins."""
    hour = (now or datetime.now(UTC)).replace(minute=0, second=0, microsecond=0)
    return hour - timedelta(hours=int(hour.timestamp()) // 3600 % step + (hours - 1) // step * step)
