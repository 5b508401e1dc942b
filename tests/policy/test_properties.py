"""Seeded properties of the policy, against plain models that use no index."""

import posixpath
import re
from urllib.parse import unquote

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from appliance.policy import Request, compile_profile, decide, narrowest_rule, parse_narrowing, parse_rule
from appliance.policy.index import PathTable
from tests.fuzz import targets

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None, phases=[Phase.generate])

HOSTS = ["corp.example", "a.corp.example", "b.a.corp.example", "xcorp.example"]
PATTERNS = [*HOSTS, "*", "*.corp.example", "*.a.corp.example"]
PATHS = ["", "/a", "/a/", "/a/b", "/ab", "/A"]


def one(*options):
    return st.sampled_from(options)


rules = st.tuples(
    one("", "GET ", "GET,POST "), one("", "https://", "http://"), one(*PATTERNS), one("", ":81"), one(*PATHS)
).map("".join)
requests = st.tuples(
    one("https", "http"), one(*HOSTS), one(80, 81, 443), one("GET", "POST"), one("/", *PATHS[1:], "/a/b/c")
).map(lambda fields: Request(*fields))
odd_paths = st.lists(
    one("/", "/", "a", "b", "A", ".", "..", "%2e", "%2F", ";", "%3b", "%61", "\\", "%", "25"), max_size=8
).map(lambda parts: "/a" + "".join(parts))


def covers(rule, request, case=str):
    prefix = "".join(f"/{part}" for part in rule.path) + "/"
    return (
        (not rule.methods or request.method in rule.methods)
        and rule.scheme in ("", request.scheme)
        and rule.port in (None, request.port)
        and (rule.host == request.host or (rule.host.startswith("*") and request.host.endswith(rule.host[1:])))
        and case(request.path + "/").startswith(case(prefix))
    )


@seeded
@given(st.lists(rules, max_size=12), st.lists(rules, max_size=2), st.lists(requests, min_size=8, max_size=8))
def test_the_index_agrees_with_trying_every_rule(allow, deny, asked):
    profile = compile_profile(allow, deny)
    for request in asked:
        allowed = any(covers(parse_rule(text), request) for text in allow)
        denied = any(covers(parse_rule(text, "deny"), request, str.lower) for text in deny)
        assert decide(profile, request).reason == ("denied_by_rule" if denied else "" if allowed else "not_allowed")


@seeded
@given(st.lists(odd_paths, min_size=10, max_size=10))
def test_an_allowed_path_stays_inside_its_rule_however_a_server_reads_it(paths):
    profile = compile_profile(["x.example/a"], ["x.example/a/b"])
    for path in paths:
        if decide(profile, Request("https", "x.example", 443, "GET", path)).allowed:
            for read in (path, unquote(path), unquote(re.sub(";[^/]*", "", path)), re.sub(";[^/]*", "", unquote(path))):
                resolved = posixpath.normpath(read.replace("\\", "/")) + "/"
                assert resolved.startswith("/a/") and not resolved.lower().startswith("/a/b/")


@seeded
@given(requests, st.lists(odd_paths.filter(lambda path: "\\" not in path), min_size=1, max_size=3))
def test_the_narrowest_rule_allows_its_requests(request, paths):
    asked = [request._replace(path=path) for path in paths]
    profile = compile_profile([narrowest_rule(*asked)])

    assert all(decide(profile, one).allowed for one in asked)


@seeded
@given(st.lists(rules, max_size=8), requests, *[st.lists(one(*PATTERNS, "8.8.0.0/16", "10.0.0.1"), max_size=3)] * 2)
def test_narrowing_never_widens(allow, request, also, never):
    profile, answers = compile_profile(allow), ["8.8.8.8", "10.0.0.1", "1.1.1.1"]

    narrowed = decide(profile, request, narrowing=parse_narrowing(also, never), addresses=answers)

    assert set(narrowed.addresses) <= set(decide(profile, request, addresses=answers).addresses)


@seeded
@given(rules | st.text() | st.text("aA0x.:*/[]%-_ ,ß\u3002"))
def test_any_text_is_refused_or_has_a_stable_normal_form(text):
    targets.rule(text.encode())
    targets.host(text.encode())


def test_ten_thousand_rules_take_as_many_steps_as_ten(monkeypatch):
    steps, match = [], PathTable.match
    monkeypatch.setattr(PathTable, "match", lambda *arguments: steps.append(1) or match(*arguments))

    def count(size):
        shapes = ["h{}.example", "*.d{}.example", "a.example/p{}", "a.example:1{}"]
        profile = compile_profile([*(shapes[n % 4].format(n) for n in range(size - 1)), "a.example/last"])
        steps.clear()
        assert decide(profile, Request("https", "a.example", 443, "GET", "/last/x")).allowed
        return len(steps)

    assert count(10_000) == count(10) == 1
