"""The one normal form of a host, used alike for policy, dialling, injection and audit."""

import ipaddress
import re
from collections.abc import Iterator

import idna

from appliance.errors import Invalid
from appliance.logs import printable

DEFAULT_PORTS = {"https": 443, "http": 80}

_LABEL = re.compile(r"[a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?")
# Resolvers read a name that ends in such a label as an address: 2130706433, 127.1, 0x7f.0.0.1.
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_AUTHORITY = re.compile(r"(\[[^\]]*\]|[^:\[\]]*)(?::([^:]*))?")


def quoted(text: str) -> str:
    """Somebody's input, fit to stand in a message."""
    return f'"{printable(text[:100])}{"..." if len(text) > 100 else ""}"'


def normalise_host(text: str) -> str:
    """A lower-case ASCII name without its trailing dot, or an address in its usual form, without brackets."""
    if not text:
        raise Invalid("the host is missing")
    if len(text) > 1024:
        raise Invalid(f"the host {quoted(text)} is longer than 253 characters")
    if ":" in text:
        return parse_address(text)
    name = (text.lower() if text.isascii() else _to_ascii(text)).removesuffix(".")
    labels = name.split(".")
    if _NUMBER.fullmatch(labels[-1]):
        return parse_address(name)
    if len(name) > 253:
        raise Invalid(f"the host {quoted(text)} is longer than 253 characters")
    if not all(map(_LABEL.fullmatch, labels)):
        raise Invalid(
            f"{quoted(text)} is not a host name: each part between dots has 1 to 63 letters, digits or inner hyphens"
        )
    return name


def parse_address(text: str) -> str:
    """The usual form of an IPv4 or IPv6 address. Octal, hexadecimal and short spellings of IPv4 are refused."""
    bare = text[1:-1] if text.startswith("[") and text.endswith("]") and ":" in text else text
    try:
        address = ipaddress.ip_address(bare)
    except ValueError:
        raise Invalid(f"{quoted(text)} is not an address; write it like 10.20.0.5 or fd00::5") from None
    if isinstance(address, ipaddress.IPv6Address):
        if address.scope_id:
            raise Invalid(f"the address {quoted(text)} has a zone, which is not supported")
        return str(address.ipv4_mapped or address)
    return str(address)


def is_address(host: str) -> bool:
    """Whether a normalised host is an address."""
    return ":" in host or host.rpartition(".")[2].isdigit()


def split_authority(text: str) -> tuple[str, int | None]:
    """`HOST[:PORT]` as the host, not yet normalised, and the port."""
    if "@" in text:
        raise Invalid("a host cannot carry a user name or password; use a secret")
    match = _AUTHORITY.fullmatch(text)
    if not match:
        raise Invalid(f"{quoted(text)} is not HOST or HOST:PORT; an IPv6 address goes in brackets, like [fd00::5]")
    host, port = match.groups()
    if port is None:
        return host, None
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) < 65536):
        raise Invalid(f"the port must be a number from 1 to 65535, not {quoted(port)}")
    return host, int(port)


def authority(host: str, port: int | None, scheme: str = "") -> str:
    """`HOST[:PORT]` as it stands in a URL, without the scheme's usual port."""
    name = f"[{host}]" if ":" in host else host
    return name if port is None or port == DEFAULT_PORTS.get(scheme) else f"{name}:{port}"


def patterns(host: str) -> Iterator[str]:
    """Every host pattern that covers `host`, the narrowest first."""
    yield host
    if not is_address(host):
        dot = host.find(".")
        while dot >= 0:
            yield "*" + host[dot:]
            dot = host.find(".", dot + 1)
    yield "*"


def _to_ascii(text: str) -> str:
    try:
        labels = idna.uts46_remap(text, std3_rules=False).split(".")
        return ".".join(label if label.isascii() else idna.alabel(label).decode() for label in labels)
    except (UnicodeError, ValueError) as error:
        raise Invalid(f"{quoted(text)} is not a valid international host name: {printable(str(error))}") from None
