"""What a sandbox gets for a profile's name and some secrets' names. Nothing here checks a role."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from appliance import environment, policy
from appliance.access import references
from appliance.egress import mirrors
from appliance.egress.models import BUILT_IN_PROFILES, Profile, Secret
from appliance.errors import Fault, Invalid
from appliance.store.models import Setting

LISTS = ("allow", "deny", "mute", "networks")
Lists = tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class Effective:
    """A profile with all that it includes."""

    name: str
    compiled: policy.Profile
    stop_after_denials: int | None
    env: dict[str, str]  # For the guest: the mirrors' variables and the profile's own.
    files: dict[str, str]  # For the guest, by path: the mirrors' configuration.
    mirror_secrets: list[str]
    included: list[str]  # Directly or not.


def profile(name: str, drafts: Mapping[str, Profile] | None = None) -> Effective:
    """Raises Invalid if there is no such profile. `drafts` stand in for the saved profiles of their names."""
    parts = _closure(name, drafts or {})
    used = mirrors.configured() if "registries" in parts else {}
    lists = tuple(tuple(entry for part in parts.values() for entry in getattr(part, field)) for field in LISTS)
    return Effective(
        name=name,
        compiled=_compiled(name, lists, saved=not drafts),
        stop_after_denials=parts[name].stop_after_denials,
        env=mirrors.guest_env(used) | parts[name].env,
        files=mirrors.guest_files(used),
        mirror_secrets=mirrors.secret_names(used),
        included=list(parts)[1:],
    )


def secrets(effective: Effective, names: Iterable[str]) -> list[Secret]:
    """Those of the named secrets that exist, and those of the mirrors' that have a value."""
    named = set(names)
    if not named and not effective.mirror_secrets:
        return []
    found = Secret.objects.filter(name__in=[*named, *effective.mirror_secrets]).order_by("name")
    return [secret for secret in found if secret.name in named or secret.has_value]


def check(profile_name: str, names: Iterable[str], env: Iterable[str] = ()) -> Effective:
    """For new work: raise Invalid unless its profile and secrets exist, have values, and want different variables."""
    effective, names = profile(profile_name), list(names)
    found = {secret.name: secret for secret in secrets(effective, names)}
    faults = []
    for name in names:
        if name not in found:
            faults.append(Fault(references.missing("secret", name, secret_names()), "secrets"))
        elif not found[name].has_value:
            faults.append(Fault(f'secret "{name}" has no value; set one with `fumehood secret set {name}`', "secrets"))
    holders: dict[str, str] = {}
    for secret in found.values():
        if secret.env and holders.setdefault(secret.env, secret.name) != secret.name:
            both = f'"{holders[secret.env]}" and "{secret.name}"'
            faults.append(Fault(f"the secrets {both} both set {secret.env}; name only one", "secrets"))
    for variable in holders.keys() & set(env):
        message = f'this variable holds the placeholder of the secret "{holders[variable]}"; leave it out'
        faults.append(Fault(message, f"env.{variable}"))
    if faults:
        raise Invalid(faults=faults)
    return effective


def lockdown() -> dict[str, Any]:
    """`by`, `why` and `at` during a lockdown; else empty."""
    return Setting.read("lockdown", {})


def hosts() -> dict[str, str]:
    return Setting.read("hosts", {})


def trusted_cas() -> list[str]:
    return list(Setting.read("trusted_cas", {}).values())


def own_ports() -> frozenset[int]:
    """The appliance's own ports, which no rule can open."""
    more = environment.text("OWN_PORTS").replace(",", " ").split()
    if not all(port.isdecimal() for port in more):
        raise Invalid(f"FUMEHOOD_OWN_PORTS must list port numbers, not {environment.text('OWN_PORTS')!r}")
    return frozenset({environment.port(), *map(int, more)})


def profile_names() -> list[str]:
    return [*BUILT_IN_PROFILES, *Profile.objects.order_by("name").values_list("name", flat=True)]


def secret_names() -> list[str]:
    return list(Secret.objects.order_by("name").values_list("name", flat=True))


def stored(name: str) -> Profile | None:
    """A profile without its includes. A built-in one is made up on the spot."""
    if name not in BUILT_IN_PROFILES:
        return Profile.objects.filter(name=name).first()
    allow = mirrors.rules(mirrors.configured()) if name == "registries" else []
    return Profile(
        name=name, description=BUILT_IN_PROFILES[name], allow=["https://*", "http://*"] if name == "public" else allow
    )


def _closure(name: str, drafts: Mapping[str, Profile]) -> dict[str, Profile]:
    parts: dict[str, Profile] = {}
    wanted = [name]
    for next_name in wanted:
        if next_name not in parts:
            part = drafts.get(next_name) or stored(next_name)
            if part is None:
                raise Invalid(references.missing("profile", next_name, [*profile_names(), *drafts]), field="profile")
            parts[next_name] = part
            wanted += part.include
    return parts


# Both are looked up by content, so neither can go stale, not even after a transaction that rolled back.
_latest: dict[str, tuple[Lists, policy.Profile]] = {}
_compile = lru_cache(maxsize=4)(policy.compile_profile)


def _compiled(name: str, lists: Lists, saved: bool) -> policy.Profile:
    """A large profile takes megabytes, so only each one's current form is kept, and the last few drafts."""
    known = _latest.get(name)
    if known and known[0] == lists:
        return known[1]
    compiled = _compile(*lists)
    if saved:
        _latest[name] = (lists, compiled)
    return compiled
