"""How a secret is sent, where to, and what its value may be."""

import base64
import re
from collections.abc import Iterable
from dataclasses import dataclass

from appliance.errors import Fault, Invalid, nearest, parse_each
from appliance.policy.hosts import patterns, quoted
from appliance.policy.index import RuleSet
from appliance.policy.rules import parse_rule

MAX_VALUE = 16 * 1024

_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]{1,100}")
# The gateway writes these itself: they frame or route the request.
_RESERVED = {"host", "content-length", "transfer-encoding", "connection", "keep-alive", "upgrade", "te", "trailer"}
_RESERVED |= {"expect", "accept-encoding", "proxy-connection"}


@dataclass(frozen=True)
class Auth:
    """`bearer`, `basic:USERNAME` or `header:NAME`. `str()` gives that text."""

    kind: str
    argument: str = ""

    def __str__(self) -> str:
        return self.kind if self.kind == "bearer" else f"{self.kind}:{self.argument}"

    @property
    def header(self) -> str:
        return self.argument if self.kind == "header" else "Authorization"

    def header_value(self, value: bytes) -> bytes:
        if self.kind == "basic":
            return b"Basic " + self._basic(value)
        return b"Bearer " + value if self.kind == "bearer" else value

    def forms(self, value: bytes) -> tuple[bytes, ...]:
        """The strings that would give the value away in a reply."""
        return (value, self._basic(value).rstrip(b"=")) if self.kind == "basic" else (value,)

    def _basic(self, value: bytes) -> bytes:
        return base64.b64encode(self.argument.encode() + b":" + value)


@dataclass(frozen=True)
class Binding:
    """A secret without its value: all that a decision needs to know of it."""

    name: str
    auth: Auth
    send_to: RuleSet

    def has_host(self, host: str) -> bool:
        covering = set(patterns(host))
        return any(rule.host in covering for rule in self.send_to)

    def is_bound_to(self, host: str, port: int) -> bool:
        return bool(self.send_to.at("https", host, port) or self.send_to.at("http", host, port))


def parse_auth(text: str) -> Auth:
    kind, colon, argument = text.strip().partition(":")
    kind, argument = kind.strip().lower(), argument.strip()
    if kind in ("bearer", "") and not colon:
        return Auth("bearer")
    if kind == "basic" and colon:
        if ":" in argument or not argument.isprintable() or len(argument) > 256:
            raise Invalid("the user name in basic:USERNAME has up to 256 characters, and no colon or control character")
        return Auth(kind, argument)
    if kind == "header" and colon:
        if not _HEADER_NAME.fullmatch(argument):
            raise Invalid(f"{quoted(argument)} is not a header name; write it like header:X-Api-Key")
        if argument.lower().replace("_", "-") in _RESERVED:
            raise Invalid(f"the header {argument} steers the request itself and cannot carry a secret")
        return Auth(kind, argument)
    # Only the first word is repeated, in case a value was pasted after it.
    hint = nearest(kind.partition(" ")[0], ["bearer", "basic:USERNAME", "header:NAME"])
    raise Invalid(f"auth must be bearer, basic:USERNAME or header:NAME{hint}")


def bind(name: str, auth: str, send_to: Iterable[str]) -> Binding:
    """Raises Invalid with faults whose fields are `auth`, `send_to` or like `send_to[0]`."""
    faults, texts = [], list(send_to)
    try:
        parsed = parse_auth(auth)
    except Invalid as error:
        faults.append(Fault(str(error), "auth"))
    if not texts:
        faults.append(Fault("a secret needs at least one place to be sent to", "send_to"))
    rules = parse_each(lambda text: parse_rule(text, "send_to"), texts, "send_to", faults)
    if faults:
        raise Invalid(faults=faults)
    return Binding(name, parsed, RuleSet(rules))


def check_value(value: str | bytes, auth: str = "bearer") -> bytes:
    """The value as bytes, or Invalid if it cannot be sent. The message never repeats the value."""
    try:
        text = value.decode() if isinstance(value, bytes) else value
        raw = text.encode()
    except UnicodeError:
        raise Invalid("the value is not UTF-8 text", field="value") from None
    basic = parse_auth(auth).kind == "basic"  # Basic is encoded, so a password may have any printable character.
    if not text.strip():
        cause = "is empty"
    elif len(raw) > MAX_VALUE:
        cause = f"is longer than {MAX_VALUE} bytes"
    elif "\n" in text or "\r" in text:
        cause = "has a line break, so it cannot be a header value"
    elif not text.isprintable():
        cause = "has a control or invisible character, so it cannot be a header value"
    elif not basic and not text.isascii():
        cause = "has a character outside ASCII, so it cannot be a header value"
    elif not basic and text != text.strip():
        cause = "starts or ends with a space, so it cannot be a header value"
    else:
        return raw
    raise Invalid(f"the value {cause}", field="value")
