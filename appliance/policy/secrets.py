"""Where a secret is sent, and what its value may be."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from appliance.errors import Fault, Invalid, parse_each
from appliance.policy import client_certificates
from appliance.policy.auth import Auth, parse_auth, with_fields
from appliance.policy.hosts import patterns
from appliance.policy.index import RuleSet
from appliance.policy.rules import parse_rule

MAX_VALUE = 16 * 1024
MAX_PEM = 64 * 1024
# What a guest's AWS clients sign with. The gateway discards their signature.
AWS_STAND_IN = "FUMEHOODSTANDINKEY00"


@dataclass(frozen=True)
class Binding:
    """A secret without its value: all that a decision needs to know of it."""

    name: str
    auth: Auth
    send_to: RuleSet
    session: bool = False

    def has_host(self, host: str) -> bool:
        covering = set(patterns(host))
        return any(rule.host in covering for rule in self.send_to)

    def is_bound_to(self, host: str, port: int) -> bool:
        return bool(self.send_to.at("https", host, port) or self.send_to.at("http", host, port))


def bind(name: str, auth: str, send_to: Iterable[str], options: Mapping[str, Any] | None = None) -> Binding:
    """`options` has the secret's other fields. Raises Invalid with faults at fields like `auth` or `send_to[0]`."""
    faults, texts, options = [], list(send_to), options or {}
    try:
        parsed = with_fields(parse_auth(auth), options)
    except Invalid as error:
        faults += [Fault(fault.message, fault.field or "auth") for fault in error.faults]
    if not texts:
        faults.append(Fault("a secret needs at least one place to be sent to", "send_to"))
    rules = parse_each(lambda text: parse_rule(text, "send_to"), texts, "send_to", faults)
    if faults:
        raise Invalid(faults=faults)
    for position, rule in enumerate(rules):
        if parsed.kind == "mtls" and rule.scheme != "https":
            raise Invalid("a client certificate is presented only over https://", field=f"send_to[{position}]")
    return Binding(name, parsed, RuleSet(rules), bool(options.get("session")))


def check_value(value: str | bytes, auth: str = "bearer") -> bytes:
    """The value as bytes, or Invalid if it cannot be sent. The message never repeats the value."""
    try:
        text = value.decode() if isinstance(value, bytes) else value
        raw = text.encode()
    except UnicodeError:
        raise Invalid("the value is not UTF-8 text", field="value") from None
    kind = parse_auth(auth).kind
    encoded = kind in ("basic", "registry", "oauth2")  # So a password may have any printable character.
    most = MAX_PEM if kind == "mtls" else MAX_VALUE
    if not text.strip():
        cause = "is empty"
    elif len(raw) > most:
        cause = f"is longer than {most} bytes"
    elif kind == "mtls":
        return client_certificates.normalised(text)
    elif "\n" in text or "\r" in text:
        cause = "has a line break, so it cannot be a header value"
    elif not text.isprintable():
        cause = "has a control or invisible character, so it cannot be a header value"
    elif not encoded and not text.isascii():
        cause = "has a character outside ASCII, so it cannot be a header value"
    elif not encoded and text != text.strip():
        cause = "starts or ends with a space, so it cannot be a header value"
    else:
        return raw
    raise Invalid(f"the value {cause}", field="value")
