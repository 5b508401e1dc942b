"""Sorts addresses into the classes that rules treat differently."""

import enum
from collections.abc import Iterable
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

# These end in an IPv4 address: compatible, mapped, translated, and NAT64's well-known prefix.
_WRAPPERS = tuple(map(IPv6Network, ["::/96", "::ffff:0:0/96", "::ffff:0:0:0/96", "64:ff9b::/96"]))
_LOCAL_NAT64 = IPv6Network("64:ff9b:1::/48")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NEVER = (IPv4Network("0.0.0.0/8"), IPv4Network("255.255.255.255/32"))
# Python releases disagree on whether these are global.
_NOT_GLOBAL = (IPv4Network("192.0.0.0/24"), IPv4Network("192.88.99.0/24"), IPv6Network("3fff::/20"))


class Kind(enum.IntEnum):
    """From the least to the most guarded."""

    PUBLIC = 0
    PRIVATE = 1
    OWN = 2
    NEVER = 3


@lru_cache(maxsize=4096)
def meanings(text: str) -> tuple[Address, ...]:
    """Where a packet to this address may end up: at the IPv4 address inside it, or at itself and any it hints at."""
    address = ip_address(text)
    if isinstance(address, IPv4Address) or int(address) <= 1:
        return (address,)
    tail = IPv4Address(int(address) & 0xFFFFFFFF)
    if any(address in wrapper for wrapper in _WRAPPERS):
        return (tail,)
    if address.sixtofour:
        return (address.sixtofour,)
    if address.teredo:
        return (address, *address.teredo)
    isatap = address.packed[8:12] in (b"\x00\x00\x5e\xfe", b"\x02\x00\x5e\xfe")
    return (address, tail) if isatap or address in _LOCAL_NAT64 else (address,)


@lru_cache(maxsize=4096)
def classify(text: str, own: frozenset[Network] = frozenset()) -> Kind:
    """The class of an address, on a host whose own addresses are `own`."""
    kind = max(_kind(address) for address in meanings(text))
    return max(kind, Kind.OWN) if touches(text, own) else kind


def touches(text: str, networks: Iterable[Network]) -> bool:
    """Whether the address, in any of its meanings, is in one of the networks."""
    addresses = (ip_address(text), *meanings(text))
    return any(address in network for network in networks for address in addresses)


def within(text: str, networks: Iterable[Network]) -> bool:
    """Whether the address, in its first meaning, is in one of the networks."""
    address = meanings(text)[0]
    return any(address in network for network in networks)


def _kind(address: Address) -> Kind:
    if address.is_link_local or address.is_multicast or address.is_unspecified or any(address in n for n in _NEVER):
        return Kind.NEVER
    if address.is_loopback:
        return Kind.OWN
    if not address.is_global or any(address in network for network in _NOT_GLOBAL):
        return Kind.PRIVATE
    return Kind.PUBLIC if address.version == 4 or address in _GLOBAL_UNICAST else Kind.PRIVATE
