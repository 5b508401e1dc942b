"""Holds a profile against its recorded traffic: what an edit would change, and which rules nothing has used."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from django.db.models import Max

from appliance import policy
from appliance.access import references
from appliance.access.callers import Caller, guarded
from appliance.audit import form, search, summaries, tallies
from appliance.audit.models import Traffic
from appliance.audit.search import Filters
from appliance.egress import explain, grants, profiles
from appliance.errors import NotFound
from appliance.policy.index import RuleSet

MOST_REQUESTS = 20_000
MOST_DESTINATIONS = 1000
MOST_CHANGES = 500
# These are denied whatever the rules say.
_NOT_BY_RULES = ("lockdown", "malformed", "host_mismatch", "secret_misdirected", "unavailable")

Place = tuple[str, str, int]


@dataclass
class Changed:
    """Requests, all alike, that the saved rules and the new ones decide differently."""

    profile: str
    method: str
    url: str
    before: str
    after: str
    reason: str  # Of the denial, be that before or after.
    rule: str  # The new rule that decides, if one does.
    last: datetime
    last_event: int
    count: int = 0
    agents: list[str] = field(default_factory=list)


@dataclass
class Replay:
    """The counts are of requests. Unless `complete`, only the latest of them were looked at."""

    newly_allowed: int = 0
    newly_denied: int = 0
    complete: bool = True
    changes: list[Changed] = field(default_factory=list)  # What would break comes first.


@dataclass(frozen=True)
class Unused:
    allow: list[str]
    deny: list[str]
    since: datetime | None  # The first request that is on record for the profile.


@guarded
def replay(caller: Caller, name: str, document: dict[str, Any]) -> Replay:
    """What saving `document` would change, for this profile and those that include it. Nothing is saved or sent."""
    _require(caller)
    profiles.preview(name, document)
    drafts = {name: profiles.draft(name, document)}
    site, result = replace(explain.site(), lockdown=False), Replay()
    tallies.try_to_catch_up()
    result.complete = tallies.is_nearly_current()
    for user in _with_includers(name):
        old = grants.profile(user).compiled if grants.stored(user) else policy.Profile()
        new = grants.profile(user, drafts).compiled
        places = _touched(user, old, new, site)
        result.complete &= len(places) <= MOST_DESTINATIONS
        for place, last_id in places[:MOST_DESTINATIONS]:
            most = MOST_REQUESTS // min(len(places), MOST_DESTINATIONS)
            recorded = _recorded(user, place, last_id, most + 1)
            result.complete &= len(recorded) <= most
            result.changes += _differences(user, recorded[:most], old, new, site)
    result.newly_allowed = sum(change.count for change in result.changes if change.after == "allowed")
    result.newly_denied = sum(change.count for change in result.changes if change.after == "denied")
    result.changes.sort(key=lambda change: (change.after == "allowed", -change.count, -change.last_event))
    del result.changes[MOST_CHANGES:]
    return result


@guarded
def unused_rules(caller: Caller, name: str, since: datetime | None = None) -> Unused:
    """The profile's own rules that have decided no request, here or where it is included, or none after `since`."""
    _require(caller)
    if (profile := grants.stored(name)) is None:
        raise NotFound(references.missing("profile", name, grants.profile_names()))
    users = _with_includers(name)
    unused = {}
    for purpose, verdict in (("allow", "allowed"), ("deny", "denied")):
        last = summaries.rule_use(users, verdict)
        rules = [profiles.rule_text(text, purpose) for text in getattr(profile, purpose)]
        unused[purpose] = [rule for rule in rules if rule not in last or (since and last[rule] < since)]
    return Unused(unused["allow"], unused["deny"], summaries.first_request(users))


def _require(caller: Caller) -> None:
    """The answers show both the rules and the traffic."""
    if not caller.can("profiles.manage"):
        caller.require("config.view")
        caller.require("audit.view")


def _with_includers(name: str) -> list[str]:
    others = (other for other in grants.profile_names() if other != name)
    return [name, *(other for other in others if name in grants.profile(other).included)]


def _touched(name: str, old: policy.Profile, new: policy.Profile, site: policy.Site) -> list[tuple[Place, int]]:
    """The destinations on record about which the edit says anything, the latest first, each with its last event."""
    edited = RuleSet({*old.allow} ^ {*new.allow} | {*old.deny} ^ {*new.deny})
    by_address = edited.has_addresses or old.networks != new.networks
    visited = Traffic.objects.filter(profile=name).exclude(host="").values_list("scheme", "host", "port")
    return [
        ((scheme, host, port), last_id)
        for scheme, host, port, last_id in visited.annotate(latest=Max("last_id")).order_by("-latest").iterator()
        if edited.at(scheme or "tcp", host, port) or (by_address and host in site.hosts)
    ]


def _recorded(name: str, place: Place, last_id: int, most: int) -> list[dict[str, Any]]:
    scheme, host, port = place
    (query,) = search.queries(Filters(host=host, profile=name), before=last_id + 1)
    requests = query.filter(scheme=scheme, port=port).exclude(reason__in=_NOT_BY_RULES).order_by("-id")
    if scheme in ("http", "https"):
        requests = requests.exclude(method="")  # Denials that were folded together, and kept only their destination.
    columns = ("id", "time", "actor", "count", "scheme", "host", "port", "method", "path", "detail")
    return [dict(row) for row in requests.values(*columns)[:most]]


def _differences(
    name: str, recorded: list[dict[str, Any]], old: policy.Profile, new: policy.Profile, site: policy.Site
) -> Iterator[Changed]:
    alike: dict[policy.Request, list[dict[str, Any]]] = {}
    for event in recorded:
        alike.setdefault(policy.request_from_event(event), []).append(event)
    for request, events in alike.items():
        before, after = policy.decide(old, request, site), policy.decide(new, request, site)
        if before.allowed != after.allowed:
            yield Changed(
                profile=name,
                method=request.git or request.method,
                url=form.url(request.scheme, request.host, request.port, request.path),
                before=before.verdict,
                after=after.verdict,
                reason=after.reason or before.reason,
                rule=after.rule,
                last=events[0]["time"],
                last_event=events[0]["id"],
                count=sum(event["count"] for event in events),
                agents=sorted({event["actor"] for event in events}),
            )
