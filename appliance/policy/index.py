"""Finds the rule that matches a request, in a time that does not depend on how many rules there are."""

from collections.abc import Iterable, Iterator, Sequence

from appliance.policy import paths
from appliance.policy.hosts import is_address, patterns
from appliance.policy.rules import Rule

_REMEMBERED = 256


class PathTable:
    """The rules that share a scheme, a host pattern and a port."""

    def __init__(self) -> None:
        self.depth = 0
        self._rules: dict[paths.Segments, dict[str, Rule]] = {}

    def add(self, rule: Rule, path: paths.Segments) -> None:
        self.depth = max(self.depth, len(path))
        by_method = self._rules.setdefault(path, {})
        for method in rule.methods or [""]:
            by_method.setdefault(method, rule)

    def match(self, methods: Sequence[str], path: paths.Segments) -> Rule | None:
        """The rule with the longest path that covers `path`, for one of `methods` or for all."""
        for length in range(min(self.depth, len(path)), -1, -1):
            if by_method := self._rules.get(path[:length]):
                for method in methods:
                    if method in by_method:
                        return by_method[method]
                if "" in by_method:
                    return by_method[""]
        return None


class RuleSet:
    """A list of rules without repeats. With `folded`, its paths are kept as `paths.fold` gives them."""

    def __init__(self, rules: Iterable[Rule] = (), folded: bool = False) -> None:
        self._rules = tuple({rule.text: rule for rule in rules}.values())
        self.has_addresses = any(is_address(rule.host) for rule in self._rules)
        self._tables: dict[tuple[str, str, int | None], PathTable] = {}
        self._recent: dict[tuple[str, str, int], tuple[PathTable, ...]] = {}
        for rule in self._rules:
            # A rule with a method or a path says nothing about a tunnel.
            every = ["https", "http"] if rule.methods or rule.path else ["https", "http", "tcp"]
            for scheme in [rule.scheme] if rule.scheme else every:
                table = self._tables.setdefault((scheme, rule.host, rule.port), PathTable())
                table.add(rule, paths.fold(rule.path) if folded else rule.path)

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RuleSet) and self._rules == other._rules

    def __hash__(self) -> int:
        return hash(self._rules)

    def at(self, scheme: str, host: str, port: int) -> tuple[PathTable, ...]:
        """The tables that cover a destination, the narrowest host pattern first."""
        tables = self._recent.get((scheme, host, port))
        if tables is None:
            keys = [(scheme, pattern, number) for pattern in patterns(host) for number in (port, None)]
            tables = tuple(self._tables[key] for key in keys if key in self._tables)
            if len(self._recent) >= _REMEMBERED:
                self._recent.clear()
            self._recent[scheme, host, port] = tables
        return tables


def first_match(tables: Iterable[PathTable], methods: Sequence[str], path: paths.Segments) -> Rule | None:
    for table in tables:
        if rule := table.match(methods, path):
            return rule
    return None
