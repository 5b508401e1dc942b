"""Creates, changes and deletes roles."""

from collections.abc import Iterator
from typing import Any

from django.db.models import QuerySet

from appliance import schemas
from appliance.access import bounds, changes, references
from appliance.access.callers import Caller, guarded, service
from appliance.access.changes import Change
from appliance.access.models import Account, Role
from appliance.access.permissions import BUILT_IN_ROLES, EVERY, LIMITS, PERMISSIONS
from appliance.errors import Conflict, Fault

_KINDS = ("profile", "secret", "image")
_MAY_BE_ZERO = ("queued", "paused_mib")
_USABLE = schemas.array(
    {
        "type": "string",
        "pattern": r"^(\*|[A-Za-z0-9][A-Za-z0-9._@-]{0,63})$",
        "x-expects": f'a name, or "{EVERY}" for all',
    }
)

SCHEMA = schemas.record(
    {
        "description": schemas.DESCRIPTION,
        "permissions": schemas.array({"type": "string", "enum": list(PERMISSIONS)}, 100),
        "profiles": {**_USABLE, "description": "`none` is always permitted."},
        "secrets": _USABLE,
        "images": {**_USABLE, "description": "Left out, it is `base`."},
        "defaults": schemas.record(
            {
                "profile": schemas.NAME,
                "secrets": schemas.array(schemas.NAME, 100),
                "image": schemas.NAME,
                **dict.fromkeys(bounds.DEFAULT_SIZES, schemas.integer()),
            }
        ),
        "limits": schemas.record(
            {name: schemas.integer(int(name not in _MAY_BE_ZERO), description=text) for name, text in LIMITS.items()}
        ),
    }
)


@guarded
def visible(caller: Caller) -> QuerySet[Role]:
    caller.require("config.view", "access.manage")
    return Role.objects.order_by("name")


def get(caller: Caller, name: str) -> Role:
    return changes.find(visible(caller), name)


@service
def save(caller: Caller, name: str, document: dict[str, Any], version: int | None = None) -> Change:
    caller.require("access.manage")
    schemas.validate(document, SCHEMA)
    old = changes.existing(Role.objects.all(), name, version)
    _refuse_built_in(name)
    fields = {
        "description": document.get("description", ""),
        "permissions": [permission for permission in PERMISSIONS if permission in document.get("permissions", ())],
        "profiles": sorted(set(document.get("profiles", ()))),
        "secrets": sorted(set(document.get("secrets", ()))),
        "images": sorted(set(document.get("images", ["base"]))),
        "defaults": document.get("defaults", {}),
        "limits": document.get("limits", {}),
    }
    role, before = old or Role(name=name), old.document if old else None
    if fields != before:
        if old:
            bounds.require_holding(caller, old)
        for field, value in fields.items():
            setattr(role, field, value)
        changes.refuse([*_unknown_names(document)] or [*_defaults_outside(role)])
        bounds.require_holding(caller, role)
    return changes.write(caller, role, before)


@service
def delete(caller: Caller, name: str, version: int | None = None) -> Change:
    caller.require("access.manage")
    role = changes.find(Role.objects.all(), name)
    _refuse_built_in(name)
    bounds.require_holding(caller, role)
    return changes.remove(caller, role, version)


def uses(kind: str, name: str) -> Iterator[str]:
    if kind == "role":
        yield from (f'{account.kind} "{account.name}"' for account in Account.objects.filter(role__name=name))
    elif kind in _KINDS:
        for role in Role.objects.order_by("name"):
            if name in getattr(role, f"{kind}s") or (kind, name) in _defaults(role).values():
                yield f'role "{role.name}"'


def install_built_in() -> None:
    for name, fields in BUILT_IN_ROLES.items():
        Role.objects.update_or_create(name=name, defaults=fields)


def _refuse_built_in(name: str) -> None:
    if name in BUILT_IN_ROLES:
        raise Conflict(f'role "{name}" is built in and cannot be changed; make a role with another name')


def _defaults(role: Role) -> dict[str, tuple[str, str]]:
    """The kind and name of each object in the role's defaults, by field."""
    named = {f"defaults.{kind}": (kind, role.defaults[kind]) for kind in ("profile", "image") if kind in role.defaults}
    return named | {
        f"defaults.secrets[{n}]": ("secret", name) for n, name in enumerate(role.defaults.get("secrets", ()))
    }


def _unknown_names(document: dict[str, Any]) -> Iterator[Fault]:
    known = {kind: set(references.names(kind)) for kind in _KINDS}
    known["image"].add("base")  # Configuration may be applied before the first image is installed.
    named = {f"{kind}s[{n}]": (kind, name) for kind in _KINDS for n, name in enumerate(document.get(f"{kind}s", ()))}
    named |= _defaults(Role(defaults=document.get("defaults", {})))
    unknown = [
        (field, kind, name) for field, (kind, name) in named.items() if name != EVERY and name not in known[kind]
    ]
    for field, kind, name in unknown[: schemas.MOST_FAULTS]:
        yield Fault(references.missing(kind, name, known[kind]), field)


def _defaults_outside(role: Role) -> Iterator[Fault]:
    for field, (kind, name) in _defaults(role).items():
        if not role.may_use(kind, name):
            yield Fault(f'{kind} "{name}" is not among the role\'s {kind}s; add it there too', field)
    for size in bounds.DEFAULT_SIZES:
        if size in role.limits and role.defaults.get(size, 0) > role.limits[size]:
            yield Fault(f"is over the role's own limit, which is {role.limits[size]}", f"defaults.{size}")
