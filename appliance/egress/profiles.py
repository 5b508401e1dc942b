"""Creates, changes and deletes profiles."""

from collections.abc import Iterator, Mapping
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any

from appliance import policy, schemas
from appliance.access import changes, references
from appliance.access.callers import Caller, guarded, service
from appliance.access.changes import Change
from appliance.egress import grants
from appliance.egress.models import BUILT_IN_PROFILES, Profile
from appliance.errors import Conflict, Fault, Forbidden, Invalid, NotFound, parse_each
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
    """The built-in profiles, which have no row, then the others by name."""
    caller.require("config.view", "profiles.manage")
    return [*filter(None, map(grants.stored, BUILT_IN_PROFILES)), *Profile.objects.order_by("name")]


@guarded
def get(caller: Caller, name: str) -> Profile:
    caller.require("config.view", "profiles.manage")
    if profile := grants.stored(name):
        return profile
    raise NotFound(references.missing("profile", name, grants.profile_names()))


def draft(name: str, document: dict[str, Any]) -> Profile:
    """An unsaved profile with the rules in their normal spelling, or Invalid with a fault for each bad one."""
    schemas.validate(document, SCHEMA)
    profile = Profile(name=name, **document)
    profile.include = list(dict.fromkeys(profile.include))
    faults: list[Fault] = []
    for field in grants.LISTS:
        setattr(profile, field, parse_each(partial(_entry_text, field), getattr(profile, field), field, faults))
    changes.refuse(faults)
    return profile


def _entry_text(field: str, text: str) -> str:
    return str(policy.parse_network(text)) if field == "networks" else rule_text(text, field)


def rule_text(text: str, purpose: Any) -> str:
    if text.strip().upper() in METHODS:  # YAML splits [GET,POST https://...] at the comma; "get" is also a host name.
        raise Invalid(
            f'"{text.strip()}" is a method without a host; inside [...], put quotes around a rule with a comma'
        )
    return policy.parse_rule(text, purpose).text


def preview(name: str, document: dict[str, Any]) -> grants.Effective:
    """What the profile would be if `document` were saved. Raises Invalid as `save` would."""
    drafts = {name: draft(name, document)}
    _check(drafts, {name: ""})
    return grants.profile(name, drafts)


@guarded
def save(caller: Caller, name: str, document: dict[str, Any], version: int | None = None) -> Change:
    caller.require("profiles.manage")
    profile = draft(name, document)
    _check({name: profile}, {name: ""})  # Compiling is slow, and cached: get it done before taking the write lock.
    return _store(caller, {name: profile}, {name: ""}, version)[0]


@guarded
def save_all(caller: Caller, documents: Mapping[str, dict[str, Any]]) -> list[Change]:
    """Save profiles that may include each other. A fault's field starts with its profile's name."""
    caller.require("profiles.manage")
    drafts = changes.each(documents, draft)
    return _store(caller, dict(zip(documents, drafts, strict=True)), {name: name for name in documents})


@service
def _store(
    caller: Caller, drafts: dict[str, Profile], fields: Mapping[str, str], version: int | None = None
) -> list[Change]:
    _check(drafts, fields)
    made = []
    for name, profile in drafts.items():
        with changes.within(fields[name]):
            _refuse_built_in(name.lower())
            old = changes.existing(Profile.objects.all(), name, version)
        if old:
            profile.pk, profile.version, profile.created_at = old.pk, old.version, old.created_at
        for field in grants.LISTS:
            setattr(profile, field, list(dict.fromkeys(getattr(profile, field))))
        made.append(changes.write(caller, profile, old.document if old else None))
    _refuse_own(caller, {name for name, change in zip(drafts, made, strict=True) if change})
    return made


def _refuse_own(caller: Caller, changed: set[str]) -> None:
    """An agent does not write the rules that it runs under, unless it manages access, and so could make a user to."""
    if caller.account.is_agent and caller.can("tasks.submit", "sandboxes.create") and not caller.can("access.manage"):
        for name in sorted(_reaching(changed, _includes())):
            if caller.role.may_use("profile", name):
                raise Forbidden(f'this changes profile "{name}", under which you can run work; a person must do that')


@service
def add_rule(caller: Caller, name: str, field: str, rule: str) -> Change:
    """Append one rule to the list `allow`, `deny` or `mute`, whatever else has changed meanwhile."""
    caller.require("profiles.manage")
    document = get(caller, name).document
    _refuse_built_in(name)
    try:
        return save(caller, name, {**document, field: [*document[field], rule]})
    except Invalid as error:
        raise Invalid(error.faults[0].message, field="rule") from None


@service
def delete(caller: Caller, name: str, version: int | None = None) -> Change:
    caller.require("profiles.manage")
    _refuse_built_in(name)
    return changes.remove(caller, get(caller, name), version)


def uses(kind: str, name: str) -> Iterator[str]:
    if kind == "profile":
        yield from (f'profile "{other}"' for other, included in _includes().items() if name in included)


def check_includers(name: str) -> None:
    """Raise Invalid unless all profiles that include `name` still compile."""
    _check_includers({name}, {}, _includes())


def _refuse_built_in(name: str) -> None:
    if name in BUILT_IN_PROFILES:
        raise Conflict(f'profile "{name}" is built in and cannot be changed; make a profile that includes it')


def _includes() -> dict[str, list[str]]:
    return {name: [] for name in BUILT_IN_PROFILES} | dict(
        Profile.objects.order_by("name").values_list("name", "include")
    )


def _check(drafts: dict[str, Profile], fields: Mapping[str, str]) -> None:
    includes = _includes() | {name: profile.include for name, profile in drafts.items()}
    unknown = [
        (other, schemas.place(fields[name], "include", position))
        for name, profile in drafts.items()
        for position, other in enumerate(profile.include)
        if other not in includes
    ]
    changes.refuse(
        [Fault(references.missing("profile", name, includes), field) for name, field in unknown[: schemas.MOST_FAULTS]]
    )
    try:
        TopologicalSorter(includes).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        field = schemas.place(next((fields[name] for name in cycle if name in drafts), ""), "include")
        raise Invalid(faults=[Fault(f"the includes form a cycle: {' -> '.join(cycle)}", field)]) from None

    for name, profile in drafts.items():
        with changes.within(fields[name]):
            try:
                grants.profile(name, drafts)
            except Invalid as error:
                own = {"allow", *(f"allow[{position}]" for position in range(len(profile.allow)))}
                faults = [fault if fault.field in own else Fault(fault.message, "include") for fault in error.faults]
                raise Invalid(faults=faults) from None
    _check_includers(set(drafts), drafts, includes)


def _reaching(names: set[str], includes: Mapping[str, list[str]]) -> set[str]:
    """These profiles, and all that include one of them, directly or not."""
    found = set(names)
    for name in TopologicalSorter(includes).static_order():
        if found.intersection(includes[name]):
            found.add(name)
    return found


def _check_includers(changed: set[str], drafts: Mapping[str, Profile], includes: Mapping[str, list[str]]) -> None:
    for name in sorted(_reaching(changed, includes) - changed):
        try:
            grants.profile(name, drafts)
        except Invalid as error:
            raise Invalid(f'this would break profile "{name}", which includes it: {error.faults[0].message}') from None
