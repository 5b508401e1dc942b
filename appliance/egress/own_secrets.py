"""Secrets that the appliance itself uses, such as its proxy's login.

A secret gets such a use when a section of the configuration names it. The use is sealed with the value, so a value
never passes between a sandbox and the appliance: each change of use voids it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from django.db.models import F

from appliance import policy
from appliance.access import references
from appliance.access.plans import Plan
from appliance.access.references import OWN_SECRET
from appliance.egress.models import Secret
from appliance.errors import Conflict, Forbidden, Invalid
from appliance.policy.auth import KINDS


@dataclass(frozen=True)
class Use:
    """A section's use of the secret in its field `secret`, at the place in its field `url`."""

    what: str
    kind: str  # The kind of `auth` that it takes.


USES = {"proxy": Use("the site's proxy", "basic")}  # By section.


def names() -> list[str]:
    return list(Secret.objects.exclude(use="").values_list("name", flat=True))


def of_section(section: str) -> Secret | None:
    return Secret.objects.filter(use=section).first()


def uses(kind: str, name: str) -> Iterator[str]:
    if kind == "secret":
        yield from (USES[secret.use].what for secret in Secret.objects.filter(name=name).exclude(use=""))


def check_kind(section: str, auth: policy.Auth, field: str) -> None:
    use = USES[section]
    if auth.kind != use.kind:
        raise Invalid(f"the secret of {use.what} needs auth {KINDS[use.kind]}, not {auth.kind}", field=field)


def stage(plan: Plan, section: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    """Add to `plan` what a new value of a section does to secrets. Return a note on the values that this voids."""
    if section not in USES:
        return ""
    old, new = before.get("secret"), after.get("secret")
    if new:
        _check(plan, section, new, after["url"])
    if old == new:
        return ""
    moves = [(name, use) for name, use in ((old, ""), (new, section)) if name]
    return "; ".join(filter(None, [_move(plan, name, use) for name, use in moves]))


def _check(plan: Plan, section: str, name: str, url: str) -> None:
    secret = plan.find(Secret, name)
    if not secret or secret.name != name:
        raise Invalid(references.missing("secret", name, plan.names("secret")), field="secret")
    binding, place = secret.binding, policy.request_from_url(url)
    check_kind(section, binding.auth, "secret")
    if not binding.send_to.at(place.scheme, place.host, place.port):
        raise Invalid(f'secret "{name}" is not for {url}; add that to its send_to', field="secret")
    if secret.use != section:
        _refuse_if_granted(name)
        plan.depends_on(partial(references.users_of, "secret", name, 1))


def _refuse_if_granted(name: str) -> None:
    try:
        references.refuse_if_used("secret", name)
    except Conflict as conflict:
        raise Invalid(f"{conflict}; the appliance needs a secret of its own", field="secret") from None


def _move(plan: Plan, name: str, use: str) -> str:
    secret = plan.find(Secret, name)
    if not secret:
        return ""
    if secret.has_value and not plan.caller.can("secrets.manage"):
        raise Forbidden(f'this voids the value of secret "{name}", which needs secrets.manage', field="secret")
    (plan.names(OWN_SECRET).add if use else plan.names(OWN_SECRET).discard)(name)
    voided = {"sealed": b"", "value_set_at": None, "value_set_by": "", "version": F("version") + 1}
    plan.then(lambda: Secret.objects.filter(name=name).update(use=use, **voided))
    if not secret.has_value:
        return ""
    return f'the value of "{name}" is void, as its use changed; enter it again with `fumehood secret set {name}`'
