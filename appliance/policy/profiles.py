"""Compiles a profile's lists, with its includes already united, into the form that decisions use."""

import ipaddress
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from appliance.errors import Fault, Invalid, parse_each
from appliance.policy.addresses import Network
from appliance.policy.hosts import DEFAULT_PORTS, patterns, quoted
from appliance.policy.index import RuleSet
from appliance.policy.rules import Purpose, Rule, parse_rule

MAX_RULES = 10_000


@dataclass(frozen=True)
class Profile:
    """`Profile()` allows nothing. Iterating over a list gives its rules."""

    allow: RuleSet = field(default_factory=RuleSet)
    deny: RuleSet = field(default_factory=RuleSet)
    mute: RuleSet = field(default_factory=RuleSet)
    networks: tuple[Network, ...] = ()

    def tunnels(self, host: str, port: int) -> bool:
        return bool(self.allow.at("tcp", host, port))

    def inspects(self, host: str, port: int) -> bool:
        """Whether some HTTP or HTTPS request to this destination has an allow rule."""
        return bool(self.allow.at("https", host, port) or self.allow.at("http", host, port))


def compile_profile(
    allow: Iterable[str] = (), deny: Iterable[str] = (), mute: Iterable[str] = (), networks: Iterable[str] = ()
) -> Profile:
    """Raises Invalid with one fault for each bad entry, whose field is like `allow[3]`."""
    texts: dict[Purpose, list[str]] = {"allow": list(allow), "deny": list(deny), "mute": list(mute)}
    if (total := sum(len(set(listed)) for listed in texts.values())) > MAX_RULES:
        raise Invalid(
            f"a profile has at most {MAX_RULES:,} rules, with those it includes, not {total:,}", field="allow"
        )
    faults: list[Fault] = []
    rules = {
        purpose: parse_each(partial(parse_rule, purpose=purpose), listed, purpose, faults)
        for purpose, listed in texts.items()
    }
    ranges = parse_each(parse_network, networks, "networks", faults)
    if faults := faults or list(_conflicts(rules["allow"], rules["deny"])):
        raise Invalid(faults=faults)
    return Profile(
        RuleSet(rules["allow"]),
        RuleSet(rules["deny"], folded=True),
        RuleSet(rules["mute"], folded=True),
        tuple(dict.fromkeys(ranges)),
    )


def parse_network(text: str) -> Network:
    """A range like 10.20.0.0/16, or one address. `str()` of it is its canonical text."""
    try:
        interface = ipaddress.ip_interface(text.strip())
    except ValueError:
        raise Invalid(f"{quoted(text)} is not an address range; write it like 10.20.0.0/16") from None
    if interface.ip != interface.network.network_address:
        raise Invalid(f'{quoted(text)} does not start its range; did you mean "{interface.network}"?')
    return interface.network


def _conflicts(allow: list[Rule], deny: list[Rule]) -> Iterator[Fault]:
    """A tunnel would carry the very requests that an HTTP rule on its host and port is meant to bound."""
    inspected = {(rule.host, rule.port): rule for rule in allow if rule.exact and not rule.uninspected}
    for rule in deny:
        if rule.scheme in DEFAULT_PORTS or rule.methods or rule.path:
            usual = [port for scheme, port in DEFAULT_PORTS.items() if rule.scheme in ("", scheme)]
            inspected.update({(rule.host, port): rule for port in ([rule.port] if rule.port else usual)})
    for position, rule in enumerate(allow):
        keys = [(pattern, rule.port) for pattern in patterns(rule.host)] if rule.uninspected else []
        if other := next((inspected[key] for key in keys if key in inspected), None):
            message = f'the tunnel "{rule}" would get around the HTTP rule "{other}" on its host and port; keep one'
            yield Fault(message, f"allow[{position}]")
