"""The kinds of credential, and the fields that each kind takes."""

import base64
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from appliance.errors import Fault, Invalid, nearest
from appliance.policy import paths
from appliance.policy.hosts import authority, quoted
from appliance.policy.requests import request_from_url

KINDS = {
    "bearer": "bearer",
    "basic": "basic:USERNAME",
    "header": "header:NAME",
    "oauth2": "oauth2",
    "registry": "registry:USERNAME",
    "aws": "aws:ACCESS_KEY_ID",
    "mtls": "mtls",
}
# By kind, its fields and whether each is required.
FIELDS: dict[str, dict[str, bool]] = {
    "oauth2": {"token_url": True, "client_id": True, "scope": False, "audience": False},
    "registry": {"token_url": False},
    "aws": {"region": True, "service": True},
}

_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]{1,100}")
# The gateway writes these itself: they frame or route the request.
_RESERVED = {"host", "content-length", "transfer-encoding", "connection", "keep-alive", "upgrade", "te", "trailer"}
_RESERVED |= {"expect", "accept-encoding", "proxy-connection"}


@dataclass(frozen=True)
class Auth:
    """How a value is used. `str()` gives the text of the `auth` field, such as `basic:USERNAME`."""

    kind: str
    argument: str = ""
    token_url: str = ""
    client_id: str = ""
    scope: str = ""
    audience: str = ""
    region: str = ""
    service: str = ""

    def __str__(self) -> str:
        return f"{self.kind}:{self.argument}" if ":" in KINDS[self.kind] else self.kind

    @property
    def fields(self) -> dict[str, str]:
        """The fields beside `auth` that are not empty."""
        return {name: value for name in FIELDS.get(self.kind, ()) if (value := getattr(self, name))}

    @property
    def header(self) -> str:
        return self.argument if self.kind == "header" else "Authorization"

    @property
    def description(self) -> str:
        """What the upstream gets, in words for people."""
        return {
            "bearer": "a bearer token",
            "basic": f'a Basic login as "{self.argument}"',
            "header": f"the header {self.argument}",
            "oauth2": f'an OAuth2 token for the client "{self.client_id}", from {self.token_url}',
            "registry": f'a registry token for "{self.argument}", limited to the repository and the method',
            "aws": f"an AWS signature by {self.argument}, for {self.service} in {self.region}",
            "mtls": "a client certificate",
        }[self.kind]

    def header_value(self, value: bytes) -> bytes:
        """The header that carries the value itself. For a registry that is the login at its token server."""
        if self.kind in ("basic", "registry"):
            return b"Basic " + self._basic(value)
        return b"Bearer " + value if self.kind == "bearer" else value

    def forms(self, value: bytes) -> tuple[bytes, ...]:
        """The strings that would give the value away in a reply."""
        if self.kind == "mtls":  # The key is never sent, so no upstream can echo it.
            return ()
        return (value, self._basic(value).rstrip(b"=")) if self.kind in ("basic", "registry") else (value,)

    def _basic(self, value: bytes) -> bytes:
        return base64.b64encode(self.argument.encode() + b":" + value)


def parse_auth(text: str) -> Auth:
    """Read the `auth` field. No message repeats more than its first word, in case a value was pasted after it."""
    kind, colon, argument = text.strip().partition(":")
    kind, argument = kind.strip().lower(), argument.strip()
    if kind in ("", "bearer", "oauth2", "mtls") and not colon:
        return Auth(kind or "bearer")
    if kind in ("basic", "registry") and colon:
        if ":" in argument or not argument.isprintable() or len(argument) > 256:
            raise Invalid(f"the user name in {KINDS[kind]} has up to 256 characters, and no colon or control character")
        if kind == "registry" and not argument:
            raise Invalid("a registry's login needs its user name, like registry:robot")
        return Auth(kind, argument)
    if kind == "header" and colon:
        if not _HEADER_NAME.fullmatch(argument):
            raise Invalid(f"{quoted(argument)} is not a header name; write it like header:X-Api-Key")
        if argument.lower().replace("_", "-") in _RESERVED:
            raise Invalid(f"the header {argument} steers the request itself and cannot carry a secret")
        return Auth(kind, argument)
    if kind == "aws" and colon:
        if not re.fullmatch(r"[A-Za-z0-9._@+-]{1,128}", argument):
            raise Invalid("aws: takes the access key's id alone, of letters, digits and . _ @ + -")
        return Auth(kind, argument)
    word, spellings = kind.partition(" ")[0], list(KINDS.values())
    hint = f'; did you mean "{KINDS[word]}"?' if word in KINDS else nearest(word, spellings)
    raise Invalid(f"auth must be {', '.join(spellings[:-1])} or {spellings[-1]}{hint}")


def with_fields(auth: Auth, given: Mapping[str, Any]) -> Auth:
    """Add the fields of its kind, each in its one spelling. Raises Invalid with a fault for each that is wrong."""
    taken, found, faults = FIELDS.get(auth.kind, {}), {}, []
    for name, parse in _PARSERS.items():
        if not (text := given.get(name, "").strip()):
            if taken.get(name):
                faults.append(Fault(f"is required with auth {KINDS[auth.kind]}", name))
        elif name not in taken:
            kinds = " or ".join(KINDS[kind] for kind in FIELDS if name in FIELDS[kind])
            faults.append(Fault(f"belongs to auth {kinds}, not {auth.kind}; leave it out, or change auth", name))
        else:
            try:
                found[name] = parse(text)
            except Invalid as error:
                faults.append(Fault(error.faults[0].message, name))
    if faults:
        raise Invalid(faults=faults)
    return replace(auth, **found)


def parse_token_url(text: str) -> str:
    if "@" in text.partition("://")[2].partition("/")[0]:  # It is not quoted, as it has a password in it.
        raise Invalid("cannot carry a login; the secret's value is the password")
    if not text.lower().startswith(("https://", "http://")) or re.search(r"[*#\s]", text):
        raise Invalid("must be one whole URL, like https://id.corp.example/oauth/token")
    request = request_from_url(text)
    if paths.readings(request.path) is None:
        raise Invalid('cannot have "." or ".." segments, or a backslash')
    query = f"?{request.query}" if request.query else ""
    return f"{request.scheme}://{authority(request.host, request.port, request.scheme)}{request.path}{query}"


def _text(text: str) -> str:
    if not text.isprintable():
        raise Invalid("has a control or invisible character")
    return text


def _word(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]+", text):
        raise Invalid("must be one word, such as eu-west-1 or s3")
    return text


_PARSERS: dict[str, Callable[[str], str]] = {
    "token_url": parse_token_url,
    "client_id": _text,
    "scope": lambda text: _text(" ".join(text.split())),
    "audience": _text,
    "region": _word,
    "service": lambda text: _word(text).lower(),
}
FIELD_NAMES = tuple(_PARSERS)
