"""The denial inbox: what each profile denied, by destination, for a person to allow, mute or dismiss."""

from dataclasses import dataclass
from datetime import datetime

from django.db.models import QuerySet

from appliance import policy
from appliance.access.callers import Caller, guarded, service
from appliance.access.changes import Change
from appliance.audit import tallies
from appliance.audit.models import Denial
from appliance.egress import profiles
from appliance.egress.models import BUILT_IN_PROFILES
from appliance.errors import Forbidden, Invalid, NotFound
from appliance.policy.hosts import authority
from appliance.policy.rules import METHODS

_WHY_NO_RULE = {
    "denied_by_rule": "a deny rule matches, and deny beats allow",
    "forbidden_address": "a rule allows the name, but not the address that it has",
    "secret_misdirected": "a secret's placeholder was sent to a host that is not its own",
    "host_mismatch": "the request named two different hosts",
    "unclear_path": "the path can be read in more than one way",
    "malformed": "the request could not be understood",
}


@dataclass(frozen=True)
class Group:
    """`rule` is the narrowest that would allow these requests. Where none would, it is empty and `note` says why."""

    id: int
    profile: str
    destination: str
    host: str
    count: int
    first: datetime
    last: datetime
    last_event: int
    agents: list[str]
    reasons: list[str]
    rule: str
    mute_rule: str
    note: str


@guarded
def groups(caller: Caller, profile: str = "", before: int | None = None, limit: int = 100) -> list[Group]:
    """The latest first. For the next page, pass the last group's `last_event` as `before`."""
    rows = _waiting(caller).order_by("-last_id")
    if profile:
        rows = rows.filter(profile=profile)
    if before is not None:
        rows = rows.filter(last_id__lt=before)
    return [_group(row) for row in rows[:limit]]


@guarded
def count(caller: Caller) -> int:
    return _waiting(caller).count()


@guarded
def get(caller: Caller, id: int) -> Group:
    if row := _waiting(caller).filter(id=id).first():
        return _group(row)
    raise NotFound(f"there is no denial {id}; somebody may have dealt with it already")


@service
def allow(caller: Caller, id: int, rule: str = "") -> Change:
    """Add `rule`, or else the suggested one, to the profile's `allow`, and take the group off the list."""
    group = _take(caller, id)
    if not (rule := rule.strip() or group.rule):
        raise Invalid(f"no rule can be suggested: {group.note}", field="rule")
    return _add(caller, group, "allow", rule)


@service
def mute(caller: Caller, id: int, rule: str = "") -> Change:
    """Keep denying and recording these requests, but out of the inbox and the tripwire's count."""
    group = _take(caller, id)
    return _add(caller, group, "mute", rule.strip() or group.mute_rule)


@service
def dismiss(caller: Caller, id: int) -> None:
    """Take the group off the list. It comes back with the next denial."""
    _record(caller, "denial.dismissed", _take(caller, id))


def _waiting(caller: Caller) -> QuerySet[Denial]:
    caller.require("audit.view", "profiles.manage")
    tallies.try_to_catch_up()
    return Denial.objects.all()


def _take(caller: Caller, id: int) -> Group:
    caller.require("profiles.manage")
    if caller.account.is_agent:
        raise Forbidden("only a person can allow, mute or dismiss a denial")
    group = get(caller, id)
    Denial.objects.filter(id=id).delete()
    return group


def _add(caller: Caller, group: Group, field: str, rule: str) -> Change:
    change = profiles.add_rule(caller, group.profile, field, rule)
    _record(caller, "denial.allowed" if field == "allow" else "denial.muted", group, profiles.rule_text(rule, field))
    return change


def _record(caller: Caller, kind: str, group: Group, rule: str = "") -> None:
    caller.record(
        kind,
        subject=f"profile:{group.profile}",
        profile=group.profile,
        host=group.host,
        rule=rule,
        detail={"destination": group.destination, "denials": group.count, "agents": group.agents},
    )


def _group(row: Denial) -> Group:
    rule = _suggestion(row) if "not_allowed" in row.reasons else ""
    if row.profile in BUILT_IN_PROFILES:
        note = f'profile "{row.profile}" is built in and cannot be changed; give the role a profile with this rule'
    else:
        note = "; ".join(_WHY_NO_RULE[reason] for reason in row.reasons if reason in _WHY_NO_RULE)
    return Group(
        id=row.id,
        profile=row.profile,
        destination=row.destination,
        host=row.host,
        count=row.count,
        first=row.first,
        last=row.last,
        last_event=row.last_id,
        agents=row.agents,
        reasons=row.reasons,
        rule=rule,
        mute_rule=f"{row.scheme}{'://' if row.scheme else ''}{authority(row.host, row.port or None)}",
        note=note or ("" if rule else "no rule can describe these requests"),
    )


def _suggestion(row: Denial) -> str:
    try:
        if row.scheme in ("tcp", ""):
            return policy.narrowest_rule(policy.Request("tcp", row.host, row.port))
        url = row.destination + (row.path if row.path.startswith("/") else "/")
        requests = [policy.request_from_url(url, method) for method in row.methods if method in METHODS]
    except Invalid:
        return ""
    return policy.narrowest_rule(*requests)
