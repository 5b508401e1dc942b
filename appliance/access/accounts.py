"""Creates, changes, suspends and deletes users and agents."""

import secrets
from typing import Any

from django.contrib.auth.hashers import make_password
from django.contrib.auth.password_validation import validate_password
from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import QuerySet
from django.dispatch import Signal
from django.utils import timezone

from appliance import schemas
from appliance.access import bounds, changes, references, tokens
from appliance.access.callers import SYSTEM, Caller, guarded, service
from appliance.access.changes import Change
from appliance.access.models import Account, Kind, Role
from appliance.access.permissions import ADMIN
from appliance.audit import chain
from appliance.errors import Conflict, Fault, Forbidden, Invalid
from appliance.store import generation

_AGENT = {"role": schemas.NAME, "description": schemas.DESCRIPTION}
_ACTIVE = {"type": "boolean", "description": "Left out, it stays as it is."}
SCHEMAS = {
    "agent": schemas.record(_AGENT, required=["role"]),
    "user": schemas.record({**_AGENT, "active": _ACTIVE}, required=["role"]),
}
PASSWORD = {"type": "string", "minLength": 12, "maxLength": 1000, "writeOnly": True}

# Sent with `account`, inside the reset's transaction, for whatever else guards its sign-in to start afresh.
sign_in_reset = Signal()


@guarded
def visible(caller: Caller, kind: str) -> QuerySet[Account]:
    caller.require("config.view", "access.manage", *(["work.contain"] if kind == Kind.AGENT else []))
    return Account.objects.filter(kind=kind).order_by("name")


def get(caller: Caller, kind: str, name: str) -> Account:
    return changes.find(visible(caller, kind), name, kind)


@service
def save(caller: Caller, kind: str, name: str, document: dict[str, Any], version: int | None = None) -> Change:
    """`kind` is user or agent. A new user has no password until `reset_password` gives it one."""
    caller.require("access.manage")
    schemas.validate(document, SCHEMAS[kind])
    old = changes.existing(Account.objects.all(), name, version)
    if name.lower() == SYSTEM:
        raise Conflict(f'"{SYSTEM}" is the name of the appliance itself in the audit trail', field="name")
    if old and old.kind != kind:
        raise Conflict(f'the {old.kind} "{name}" has that name already', field="name")
    role = Role.objects.filter(name=document["role"]).first()
    if role is None:
        known = Role.objects.values_list("name", flat=True)
        raise Invalid(faults=[Fault(references.missing("role", document["role"], known), "role")])

    account = old or Account(name=name, kind=kind, role=role, password=make_password(None), events_after=chain.head())
    before, former_role, was_admin = old.document if old else None, account.role, old and _is_admin(old)
    account.role, account.description = role, document.get("description", "")
    account.is_active = document.get("active", account.is_active)
    if account.document != before:
        bounds.require_holding(caller, former_role, "role")
        bounds.require_holding(caller, role, "role")
    if was_admin and not _is_admin(account):
        _keep_an_admin(account)
    return changes.write(caller, account, before)


@service
def delete(caller: Caller, kind: str, name: str, version: int | None = None) -> Change:
    """Its tokens go with it and its work is stopped. Its tasks and events stay, under its name."""
    caller.require("access.manage")
    account = get(caller, kind, name)
    bounds.require_holding(caller, account.role)
    if _is_admin(account):
        _keep_an_admin(account)
    return changes.remove(caller, account, version)


@service
def suspend(caller: Caller, name: str, why: str = "") -> Account:
    """Refuse an agent's tokens and stop its work, until it is resumed. People are deactivated instead."""
    return _set_suspended(caller, name, True, why)


@service
def resume(caller: Caller, name: str, why: str = "") -> Account:
    return _set_suspended(caller, name, False, why)


def _set_suspended(caller: Caller, name: str, suspended: bool, why: str) -> Account:
    caller.require("work.contain")
    schemas.validate(why, schemas.DESCRIPTION, "why")
    agent = get(caller, Kind.AGENT, name)
    if agent.suspended != suspended:
        agent.suspended = suspended
        agent.suspended_by, agent.suspended_why = (caller.name, why) if suspended else ("", "")
        agent.suspended_at = timezone.now() if suspended else None
        agent.save()
        kind = "agent.suspended" if suspended else "agent.resumed"
        caller.record(kind, severity="warning", subject=agent.subject, detail={"why": why})
        generation.advance()
    return agent


@guarded
def reset_password(caller: Caller, name: str, password: str | None = None) -> str:
    """Give a user this password or a random one, and return it. It ends their sessions, lockout and authenticator."""
    caller.require("access.manage")
    user = get(caller, Kind.USER, name)
    bounds.require_holding(caller, user.role)
    if user.pk == caller.account.pk:  # Else a borrowed token or session would do for the password and authenticator.
        raise Forbidden("change your own password in the console, or with `fumehood user reset-password` on the host")
    if password is None:
        password = _random_password()
    else:
        _check_password(user, password)
    hashed = make_password(password)  # Slow by design, so it is done before taking the write lock.
    with transaction.atomic():
        user = get(caller, Kind.USER, name)
        bounds.require_holding(caller, user.role)
        _store_password(caller, user, hashed, "password.reset")
        sign_in_reset.send(Account, account=user)
    return password


@guarded
def change_password(caller: Caller, old: str, new: str) -> None:
    """The caller's own. Afterwards `caller.account` has the new hash, for the session to be kept."""
    user = caller.account
    if user.is_agent or not user.check_password(old):
        raise Invalid("the current password is wrong", field="old")
    _check_password(user, new)
    hashed = make_password(new)
    with transaction.atomic():
        _store_password(caller, user, hashed, "password.changed")


def ensure_admin() -> tuple[str, str] | None:
    """On a site with no users, create `admin` and return its password and token.

    Call it inside a transaction that also writes them down, so that a full disk does not lose them.
    """
    if Account.objects.filter(kind=Kind.USER).exists():
        return None
    system = Caller.system()
    with transaction.atomic():
        save(system, Kind.USER, ADMIN, {"role": ADMIN}, changes.NEW)
        return reset_password(system, ADMIN), tokens.create(system, ADMIN, "first start")[1]


def _random_password() -> str:
    return "-".join("".join(secrets.choice("abcdefghjkmnpqrstuvwxyz23456789") for _ in range(6)) for _ in range(4))


def _check_password(user: Account, password: str) -> None:
    schemas.validate(password, PASSWORD, "password")
    try:
        validate_password(password, user)
    except ValidationError as error:
        raise Invalid(faults=[Fault(message, "password") for message in error.messages]) from None


def _store_password(caller: Caller, user: Account, hashed: str, kind: str) -> None:
    user.password = hashed
    user.save(update_fields=["password"])
    caller.record(kind, subject=user.subject)


def _is_admin(account: Account) -> bool:
    return not account.is_agent and account.is_active and account.role.name == ADMIN


def _keep_an_admin(leaving: Account) -> None:
    if not Account.objects.filter(kind=Kind.USER, is_active=True, role__name=ADMIN).exclude(pk=leaving.pk).exists():
        raise Conflict(f'user "{leaving.name}" is the last admin; make another user an admin first')
