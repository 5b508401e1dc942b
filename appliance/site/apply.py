"""Applies a site file: all of it or nothing, and deleting nothing that it omits."""

from collections.abc import Iterator
from typing import Any

from django.db import transaction

from appliance import schemas
from appliance.access import accounts, changes, roles
from appliance.access.callers import Caller, guarded
from appliance.access.changes import Change
from appliance.access.permissions import ADMIN
from appliance.egress import profiles, secrets
from appliance.errors import Fault, Problem
from appliance.site import export, reader, sections, writer

SCHEMA = schemas.record(
    {
        "version": {"type": "integer", "const": 1},
        **{name: section.schema for name, section in sections.SECTIONS.items()},
        "profiles": schemas.mapping(schemas.NAME, profiles.SCHEMA, 2000),
        "secrets": schemas.mapping(schemas.NAME, secrets.SCHEMA, 2000),
        "roles": schemas.mapping(schemas.NAME, roles.SCHEMA, 2000),
        "users": schemas.mapping(schemas.NAME, accounts.SCHEMAS["user"], 2000),
        "agents": schemas.mapping(schemas.NAME, accounts.SCHEMAS["agent"], 2000),
    }
)
# Each section comes after those that it can name.
_ORDER = ("secrets", *sections.SECTIONS, "profiles", "roles", "users", "agents")
_PERMISSIONS = {"profiles": "profiles.manage", "secrets": "secrets.manage"}


@guarded
def apply(caller: Caller, data: bytes, check: bool = False) -> list[Change]:
    """A Change for everything in the file, false where it is so already. With `check`, they are rolled back."""
    caller.require("profiles.manage", "secrets.manage", "access.manage", "site.manage")
    source = reader.read(data, SCHEMA)
    document = source.document
    try:
        changes.refuse(list(_values_of_secrets(document.get("secrets"))))
        schemas.validate(document, SCHEMA)
        with transaction.atomic():
            made = [
                change for name in _ORDER if document.get(name) for change in _section(caller, name, document[name])
            ]
            transaction.set_rollback(check)
    except Problem as problem:
        raise source.locate(problem) from None
    return made


def _section(caller: Caller, name: str, entries: dict[str, Any]) -> list[Change]:
    with changes.within(name):
        if name in sections.SECTIONS:
            return [sections.save(caller, name, entries, merge=True)]
        caller.require(_PERMISSIONS.get(name, "access.manage"))
        # Egress waits while this holds the write lock, so what is plainly unchanged is not saved one by one.
        same = {
            item.name: Change(item.subject, item.document, item.document)
            for item in export.objects()[name]
            if item.name in entries and entries[item.name] == writer.brief(item.document)
        }
        return [*same.values(), *_save(caller, name, {key: entry for key, entry in entries.items() if key not in same})]


def _save(caller: Caller, name: str, entries: dict[str, Any]) -> list[Change]:
    if name == "profiles":
        return profiles.save_all(caller, entries)
    if name in ("secrets", "roles"):
        save = secrets.save if name == "secrets" else roles.save
        return changes.each(entries, lambda key, entry: save(caller, key, entry))
    # New admins first, so that one file can hand the site over from its last admin.
    ordered = sorted(entries.items(), key=lambda item: (item[1]["role"] != ADMIN, not item[1].get("active", True)))
    return changes.each(dict(ordered), lambda key, entry: accounts.save(caller, name[:-1], key, entry))


def _values_of_secrets(section: Any) -> Iterator[Fault]:
    """These come first, as the schema's messages would quote the value."""
    if isinstance(section, str):
        yield Fault("must be a mapping of names to declarations", "secrets")
    for name, entry in section.items() if isinstance(section, dict) else ():
        if isinstance(entry, str) or (isinstance(entry, dict) and "value" in entry):
            message = (
                "a secret's value never goes in this file; declare its send_to here, then use `fumehood secret set`"
            )
            yield Fault(message, schemas.place("secrets", name, "" if isinstance(entry, str) else "value"))
