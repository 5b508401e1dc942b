"""Creates, changes and deletes profiles."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from appliance import policy, schemas
from appliance.access import changes, plans, references
from appliance.access.callers import Caller, guarded
from appliance.access.changes import Change
from appliance.access.plans import Plan
from appliance.egress import grants, includes
from appliance.egress.models import BUILT_IN_PROFILES, Profile
from appliance.errors import Conflict, Fault, Forbidden, Invalid, NotFound, parse_each
from appliance.policy.addresses import Network
from appliance.policy.profiles import shared_rule
from appliance.policy.rules import METHODS

_RULES = schemas.array(schemas.STRING, policy.MAX_RULES)

SCHEMA = schemas.record(
    {
        "description": schemas.DESCRIPTION,
        "include": schemas.array(schemas.NAME, 100, description="Profiles whose rules and networks count too."),
        "allow": {**_RULES, "examples": [["GET,HEAD https://wiki.corp.example/public/"]]},
        "deny": _RULES,
        "mute": _RULES,
        "networks": schemas.array(schemas.STRING, 1000, description="Private ranges that *.domain rules may reach."),
        "stop_after_denials": schemas.nullable(schemas.integer(1, 100_000)),
        "env": schemas.mapping(schemas.VARIABLE, {"type": "string", "maxLength": 8192}, 100),
    }
)


@guarded
def visible(caller: Caller) -> list[Profile]:
    """List the built-in profiles, which have no row, and then the others by name."""
    caller.require("config.view", "profiles.manage")
    return [*filter(None, map(grants.stored, BUILT_IN_PROFILES)), *Profile.objects.order_by("name")]


@guarded
def get(caller: Caller, name: str) -> Profile:
    caller.require("config.view", "profiles.manage")
    if profile := grants.stored(name):
        return profile
    raise NotFound(references.missing("profile", name, grants.profile_names()))


def draft(name: str, document: dict[str, Any]) -> Profile:
    """Return an unsaved profile with its rules normalised, or raise Invalid with a fault for each bad one."""
    schemas.validate(document, SCHEMA)
    return _draft(name, document)


def _draft(name: str, document: dict[str, Any]) -> Profile:
    profile = Profile(name=name, **document)
    profile.include = list(dict.fromkeys(profile.include))
    faults: list[Fault] = []
    parsed = {
        field: parse_each(partial(_entry, field), getattr(profile, field), field, faults) for field in grants.LISTS
    }
    changes.refuse(faults)
    for field, entries in parsed.items():
        setattr(profile, field, list(map(str, entries)))
    _ = profile.compiled  # While the parsed rules are still in memory.
    return profile


def _entry(field: Any, text: str) -> policy.Rule | Network:
    if field == "networks":
        return policy.parse_network(text)
    if text.strip().upper() in METHODS:  # YAML splits [GET,POST https://...] at the comma; "get" is also a host name.
        raise Invalid(
            f'"{text.strip()}" is a method without a host; inside [...], put quotes around a rule with a comma'
        )
    return shared_rule(text, field)


def rule_text(text: str, purpose: str) -> str:
    return str(_entry(purpose, text))


def warnings(profile: Profile) -> tuple[Fault, ...]:
    """List what is legal in a profile's own rules, but cannot be what its author meant."""
    return rule_warnings({field: getattr(profile, field) for field in ("allow", "deny", "mute")})


def rule_warnings(lists: Mapping[Any, list[str]]) -> tuple[Fault, ...]:
    """Return the first warnings about lists of rules, each of which is named by its purpose."""
    found = (
        Fault(warning, f"{purpose}[{position}]")
        for purpose, texts in lists.items()
        for position, text in enumerate(texts)
        for warning in policy.rule_warnings(text, purpose)
    )
    return tuple(islice(found, schemas.MOST_FAULTS))


def preview(name: str, document: dict[str, Any]) -> grants.Effective:
    """Return what the profile would be if `document` were saved. Raise Invalid as `save` would."""
    drafts = {name: draft(name, document)}
    includes.check(drafts, {name: ""})
    return grants.profile(name, drafts)


@guarded
def save(caller: Caller, name: str, document: dict[str, Any], version: int | None = None) -> Change:
    caller.require("profiles.manage")
    drafts = {name: draft(name, document)}
    return plans.carry_out(caller, lambda plan: _stage(plan, drafts, {name: ""}, version)[0])


def stage_all(plan: Plan, documents: Mapping[str, dict[str, Any]]) -> list[Change]:
    """Add the saving of profiles to `plan`. The documents fit SCHEMA."""
    drafts = dict(zip(documents, changes.each(documents, _draft), strict=True))
    return _stage(plan, drafts, {name: name for name in documents})


def _stage(
    plan: Plan, drafts: dict[str, Profile], fields: Mapping[str, str], version: int | None = None
) -> list[Change]:
    plan.load(Profile, drafts)
    made = {}
    for name, typed in drafts.items():
        with changes.within(fields[name]):
            _refuse_built_in(name.lower())
            old = plan.existing(Profile, name, version)
        without_repeats = {field: list(dict.fromkeys(getattr(typed, field))) for field in grants.LISTS}
        made[name] = plan.put(Profile(name=name, **typed.document | without_repeats), old, warnings=warnings(typed))
    if changed := {name: drafts[name] for name, change in made.items() if change}:
        _refuse_own(plan.caller, includes.check_in(plan, changed, fields))
    return list(made.values())


def _refuse_own(caller: Caller, affected: set[str]) -> None:
    """Stop an agent from editing the rules that it runs under, unless it manages access and so could anyway."""
    if caller.account.is_agent and caller.can("tasks.submit", "sandboxes.create") and not caller.can("access.manage"):
        for name in sorted(affected):
            if caller.role.may_use("profile", name):
                raise Forbidden(f'this changes profile "{name}", under which you can run work; a person must do that')


@guarded
def add_rule(caller: Caller, name: str, field: str, rule: str, then: Callable[[], object] | None = None) -> Change:
    """Append one rule to the list `allow`, `deny` or `mute`, whatever else has changed meanwhile.

    `then` runs in the same transaction. The warnings are those about this rule.
    """
    caller.require("profiles.manage")
    _refuse_built_in(name)

    def work(plan: Plan) -> Change:
        document = get(caller, name).document
        try:
            drafts = {name: draft(name, {**document, field: [*document[field], rule]})}
            [change] = _stage(plan, drafts, {name: ""})
        except Invalid as error:
            raise Invalid(error.faults[0].message, field="rule") from None
        if then:
            plan.then(then)
        found = rule_warnings({field: [rule]})
        return replace(change, warnings=tuple(replace(fault, field="rule") for fault in found))

    return plans.carry_out(caller, work)


@guarded
def delete(caller: Caller, name: str, version: int | None = None) -> Change:
    caller.require("profiles.manage")
    _refuse_built_in(name)
    return plans.carry_out(caller, lambda plan: plan.remove(get(caller, name), version))


def uses(kind: str, name: str) -> Iterator[str]:
    if kind == "profile":
        yield from (f'profile "{other}"' for other, included in includes.graph().items() if name in included)


def includers(name: str) -> list[str]:
    """Return the profiles that include this one, directly or not. No rules are read."""
    return sorted(includes.reaching({name}, includes.graph()) - {name})


def _refuse_built_in(name: str) -> None:
    if name in BUILT_IN_PROFILES:
        raise Conflict(f'profile "{name}" is built in and cannot be changed; make a profile that includes it')
