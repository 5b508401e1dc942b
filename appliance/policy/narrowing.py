"""Limits that a sandbox's owner adds to its profile. They can only take away."""

from collections.abc import Iterable
from dataclasses import dataclass

from appliance.errors import Fault, Invalid, parse_each
from appliance.policy.addresses import Network, touches, within
from appliance.policy.hosts import is_address, patterns, quoted
from appliance.policy.profiles import parse_network
from appliance.policy.rules import parse_host_pattern

MAX_ENTRIES = 1000


@dataclass(frozen=True)
class Places:
    hosts: frozenset[str] = frozenset()
    networks: tuple[Network, ...] = ()

    @classmethod
    def of(cls, places: list[str | Network]) -> "Places":
        hosts = frozenset(place for place in places if isinstance(place, str))
        return cls(hosts, tuple(place for place in places if not isinstance(place, str)))

    def names(self, host: str) -> bool:
        return not self.hosts.isdisjoint(patterns(host))


@dataclass(frozen=True)
class Narrowing:
    """Nothing in `deny` passes. With `closed`, only what is in `allow` does."""

    allow: Places
    deny: Places
    closed: bool

    def permits_name(self, host: str) -> bool:
        """False if the name alone settles it, so that it need not be resolved."""
        if self.deny.names(host):
            return False
        return not self.closed or self.allow.names(host) or bool(self.allow.networks)

    def needs_address(self, host: str) -> bool:
        """Whether a name that `permits_name` could still be refused for its address."""
        return bool(self.deny.networks) or (self.closed and not self.allow.names(host))

    def permits_address(self, host: str, address: str) -> bool:
        if touches(address, self.deny.networks):
            return False
        return not self.closed or self.allow.names(host) or within(address, self.allow.networks)


def parse_narrowing(allow: Iterable[str] = (), deny: Iterable[str] = (), deny_all: bool = False) -> Narrowing | None:
    """Entries are host names, `*.domain`, `*`, addresses and ranges. None if they restrict nothing.

    With any `allow` entry, with `deny_all`, or with `*` or `0.0.0.0/0` in `deny`, only what `allow` lists passes.
    Any other `deny` entry beats `allow`. Faults have fields like `allow[0]`.
    """
    allowed, denied = _places(list(allow), "allow"), _places(list(deny), "deny")
    closed = deny_all or allowed != Places() or "*" in denied.hosts
    denied = Places(denied.hosts - {"*"}, denied.networks)
    return Narrowing(allowed, denied, closed) if closed or denied != Places() else None


def widening(old: Narrowing | None, new: Narrowing | None) -> str:
    """Say what `new` could let through that `old` does not, or nothing. A name may resolve to any address."""
    if old is None:
        return ""
    new = new or Narrowing(Places(), Places(), closed=False)
    if old.closed and not new.closed:
        return "allow all that the profile does"
    if old.closed and not old.allow.names("*") and (added := _uncovered(new.allow, old.allow)):
        return f"allow {added[0]}"
    only_names = new.closed and not new.allow.networks
    for place in _uncovered(old.deny, new.deny):
        if isinstance(place, str):
            alone = Places(frozenset([place]))
            unreachable = only_names and not new.allow.names(place) and not any(map(alone.names, new.allow.hosts))
        else:
            unreachable = only_names and not new.allow.hosts
        if not unreachable:
            return f"no longer deny {place}"
    return ""


def _uncovered(places: Places, by: Places) -> list[str | Network]:
    ranges = set(by.networks)
    lengths = {one.prefixlen for one in ranges}

    def is_covered(network: Network) -> bool:
        return any(network.supernet(new_prefix=length) in ranges for length in lengths if length <= network.prefixlen)

    hosts = sorted(host for host in places.hosts if not by.names(host))
    return [*hosts, *(network for network in places.networks if not is_covered(network))]


def _places(entries: list[str], field: str) -> Places:
    if len(entries) > MAX_ENTRIES:
        raise Invalid(f"{field} has at most {MAX_ENTRIES:,} entries", field=field)
    faults: list[Fault] = []
    places = parse_each(parse_place, entries, field, faults)
    if faults:
        raise Invalid(faults=faults)
    return Places.of(places)


def parse_place(entry: str) -> str | Network:
    """A host pattern, or a range."""
    if "://" in entry:
        raise Invalid(f"{quoted(entry)} is a URL; give a host name, an address or a range")
    host = "" if "/" in entry else parse_host_pattern(entry.strip())
    if host and not is_address(host):
        return host
    network = parse_network(host or entry)
    return "*" if str(network) == "0.0.0.0/0" else network  # Clients use this range to mean all traffic, IPv6 included.
