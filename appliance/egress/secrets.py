"""Declares secrets, and seals their values to the gateway's key. Nothing here can read a value back."""

from collections.abc import Iterator
from typing import Any

from django.conf import settings
from django.db.models import QuerySet
from django.utils import timezone

from appliance import policy, schemas
from appliance.access import changes
from appliance.access.callers import Caller, guarded, service
from appliance.access.changes import Change
from appliance.egress import mirrors, profiles
from appliance.egress.models import Secret
from appliance.errors import Fault, Unavailable, parse_each
from appliance.gateway import sealing
from appliance.store import generation

SCHEMA = schemas.record(
    {
        "description": schemas.DESCRIPTION,
        "auth": {
            "type": "string",
            "maxLength": 300,
            "description": "bearer (the default), basic:USERNAME or header:NAME",
        },
        "send_to": schemas.array(schemas.STRING, 100, minItems=1, examples=[["https://llm.corp.example/v1/"]]),
        "env": {
            **schemas.VARIABLE,
            "pattern": "^([A-Za-z_][A-Za-z0-9_]{0,127})?$",
            "description": "The variable in which the guest gets a placeholder.",
        },
    },
    required=["send_to"],
)
VALUE = {"type": "string", "writeOnly": True}


@guarded
def visible(caller: Caller) -> QuerySet[Secret]:
    caller.require("config.view", "secrets.manage")
    return Secret.objects.order_by("name")


def get(caller: Caller, name: str) -> Secret:
    return changes.find(visible(caller), name)


@service
def save(
    caller: Caller, name: str, document: dict[str, Any], version: int | None = None, value: str | None = None
) -> Change:
    """Declare a secret, and set its value if one is given. Another `auth` or `send_to` voids the value that it had."""
    caller.require("secrets.manage")
    schemas.validate(document, SCHEMA)
    binding = _binding(name, document)
    old = changes.existing(Secret.objects.all(), name, version)
    secret, before = old or Secret(name=name), old.document if old else None
    auth, send_to = str(binding.auth), [rule.text for rule in binding.send_to]

    note = ""
    if secret.has_value and sealing.terms(name, auth, send_to) != sealing.terms(name, secret.auth, secret.send_to):
        secret.sealed, secret.value_set_at, secret.value_set_by = b"", None, ""
        if value is None:
            note = f"its value is void, as auth or send_to changed; enter it again with `fumehood secret set {name}`"
    secret.auth, secret.send_to = auth, send_to
    secret.description, secret.env = document.get("description", ""), document.get("env", "")
    change = changes.write(caller, secret, before, note)
    if value is not None:
        set_value(caller, name, value)
    return change


@service
def set_value(caller: Caller, name: str, value: str | bytes, version: int | None = None) -> Secret:
    caller.require("secrets.manage")
    secret = get(caller, name)
    changes.check_version(f'secret "{name}"', secret.version, version)
    try:
        public_key = settings.LAYOUT.seal_public_key.read_bytes()
    except OSError as error:
        raise Unavailable(f"the gateway's public key cannot be read ({error.strerror}); has the gateway run?") from None
    action = "rotated" if secret.has_value else "set"
    secret.sealed = sealing.seal(public_key, name, secret.auth, secret.send_to, value)
    secret.value_set_at = secret.updated_at = timezone.now()
    secret.value_set_by = caller.name
    secret.version += 1
    secret.save()
    caller.record("secret.set", subject=secret.subject, detail={"action": action})
    generation.advance()
    return secret


@service
def delete(caller: Caller, name: str, version: int | None = None) -> Change:
    caller.require("secrets.manage")
    return changes.remove(caller, get(caller, name), version)


def uses(kind: str, name: str) -> Iterator[str]:
    if kind == "secret":
        yield from (
            f"the {tool} mirror" for tool, mirror in mirrors.configured().items() if mirror.get("secret") == name
        )


def _binding(name: str, document: dict[str, Any]) -> policy.Binding:
    faults: list[Fault] = []
    parse_each(lambda text: profiles.rule_text(text, "send_to"), document["send_to"], "send_to", faults)
    changes.refuse(faults)
    return policy.bind(name, document.get("auth", "bearer"), document["send_to"])
