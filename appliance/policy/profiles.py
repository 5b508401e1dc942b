"""Compiles a profile's lists into the form that decisions use, and unites it with the profiles that it includes."""

import ipaddress
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from weakref import WeakValueDictionary

from appliance.errors import Fault, Invalid, parse_each
from appliance.policy.addresses import Network
from appliance.policy.hosts import DEFAULT_PORTS, patterns, quoted
from appliance.policy.index import RuleSet, union
from appliance.policy.rules import Purpose, Rule, parse_rule

MAX_RULES = 10_000

Place = tuple[str, int | None]  # A host pattern and a port.

_parsed: WeakValueDictionary[tuple[Purpose, str], Rule] = WeakValueDictionary()


@dataclass(frozen=True)
class Profile:
    """`Profile()` allows nothing. Iterating over a list gives its rules."""

    allow: RuleSet = field(default_factory=RuleSet)
    deny: RuleSet = field(default_factory=RuleSet)
    mute: RuleSet = field(default_factory=RuleSet)
    networks: tuple[Network, ...] = ()
    parts: tuple["Profile", ...] = field(default=(), compare=False, repr=False)  # Those that it unites, if any.

    def tunnels(self, host: str, port: int) -> bool:
        return bool(self.allow.at("tcp", host, port))

    def inspects(self, host: str, port: int) -> bool:
        """Whether some HTTP or HTTPS request to this destination has an allow rule."""
        return bool(self.allow.at("https", host, port) or self.allow.at("http", host, port))

    def build_index(self) -> None:
        """Do now what the first decision would have to."""
        for rules in (self.allow, self.deny, self.mute):
            rules.build_index()

    @cached_property
    def _tunnelled(self) -> set[Place]:
        return {place for rule in self.allow for place in _tunnelled(rule)}

    @cached_property
    def _inspected(self) -> set[Place]:
        return set(_inspected(self.allow, self.deny))


def shared_rule(text: str, purpose: Purpose) -> Rule:
    """Like `parse_rule`, but a rule that is in memory already is not parsed or held a second time."""
    rule = _parsed.get((purpose, text))
    if rule is None:
        rule = parse_rule(text, purpose)
        rule = _parsed.setdefault((purpose, rule.text), rule)
    return rule


def compile_profile(
    allow: Iterable[str] = (), deny: Iterable[str] = (), mute: Iterable[str] = (), networks: Iterable[str] = ()
) -> Profile:
    """Raises Invalid with one fault for each bad entry, whose field is like `allow[3]`."""
    texts: dict[Purpose, list[str]] = {"allow": list(allow), "deny": list(deny), "mute": list(mute)}
    _check_size(sum(len(set(listed)) for listed in texts.values()))
    faults: list[Fault] = []
    rules = {
        purpose: parse_each(partial(shared_rule, purpose=purpose), listed, purpose, faults)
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


def unite(parts: Sequence[Profile]) -> Profile:
    """What `compile_profile` makes of all their lists together, faults included, without compiling a rule again."""
    if len(parts) == 1:
        return parts[0]
    united = Profile(
        union(part.allow for part in parts),
        union(part.deny for part in parts),
        union(part.mute for part in parts),
        tuple(dict.fromkeys(network for part in parts for network in part.networks)),
        tuple(parts),
    )
    if sum(len(part.allow) + len(part.deny) + len(part.mute) for part in parts) > MAX_RULES:
        _check_size(len(united.allow) + len(united.deny) + len(united.mute))  # A repeated rule counts once.
    pairs = ((one, other) for one in parts if one._tunnelled for other in parts if other is not one)
    if any(not one._tunnelled.isdisjoint(other._inspected) for one, other in pairs):
        raise Invalid(faults=_conflicts(list(united.allow), list(united.deny)))
    return united


def parse_network(text: str) -> Network:
    """A range like 10.20.0.0/16, or one address. `str()` of it is its canonical text."""
    try:
        interface = ipaddress.ip_interface(text.strip())
    except ValueError:
        raise Invalid(f"{quoted(text)} is not an address range; write it like 10.20.0.0/16") from None
    if interface.ip != interface.network.network_address:
        raise Invalid(f'{quoted(text)} does not start its range; did you mean "{interface.network}"?')
    return interface.network


def _check_size(total: int) -> None:
    if total > MAX_RULES:
        raise Invalid(
            f"a profile has at most {MAX_RULES:,} rules, with those it includes, not {total:,}", field="allow"
        )


def _conflicts(allow: list[Rule], deny: list[Rule]) -> Iterator[Fault]:
    """A tunnel would carry the very requests that an HTTP rule on its host and port is meant to bound."""
    inspected = _inspected(allow, deny)
    for position, rule in enumerate(allow):
        if other := next((inspected[place] for place in _tunnelled(rule) if place in inspected), None):
            message = f'the tunnel "{rule}" would get around the HTTP rule "{other}" on its host and port; keep one'
            yield Fault(message, f"allow[{position}]")


def _tunnelled(rule: Rule) -> list[Place]:
    return [(pattern, rule.port) for pattern in patterns(rule.host)] if rule.uninspected else []


def _inspected(allow: Iterable[Rule], deny: Iterable[Rule]) -> dict[Place, Rule]:
    inspected = {(rule.host, rule.port): rule for rule in allow if rule.exact and not rule.uninspected}
    for rule in deny:
        if rule.scheme in DEFAULT_PORTS or rule.methods or rule.path:
            usual = [port for scheme, port in DEFAULT_PORTS.items() if rule.scheme in ("", scheme)]
            inspected.update({(rule.host, port): rule for port in ([rule.port] if rule.port else usual)})
    return inspected
