"""Profiles that are compiled apart and united are the same as one that is compiled from all their lists."""

from itertools import product

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from appliance.errors import Invalid
from appliance.policy import MAX_RULES, Request, compile_profile, decide
from appliance.policy.profiles import unite

HOSTS, PATHS = ["a.corp.example", "b.corp.example"], ["", "/x", "/x/y"]
http_rules = st.builds(
    "{}https://{}{}".format,
    st.sampled_from(["", "GET ", "GET,POST "]),
    st.sampled_from([*HOSTS, "*.corp.example"]),
    st.sampled_from(PATHS),
)
rules = http_rules | http_rules | st.sampled_from(["tcp://b.corp.example:443", "tcp://a.corp.example:22", "10.0.0.1"])
profiles = st.tuples(
    st.lists(rules, max_size=5),
    st.lists(rules, max_size=2),
    st.lists(rules, max_size=2),
    st.lists(st.just("10.0.0.0/8"), max_size=1),
)


def compiled(make):
    try:
        return make()
    except Invalid:
        return None


@settings(derandomize=True, max_examples=150, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(profiles, min_size=2, max_size=4))
def test_a_union_decides_as_the_whole_does(parts):
    whole = compiled(lambda: compile_profile(*([entry for part in parts for entry in part[n]] for n in range(4))))
    united = compiled(lambda: unite([compile_profile(*part) for part in parts]))
    assert united == whole
    for host, method, path in product(HOSTS, ["GET", "POST", "PUT"], ["/", "/x/z", "/x/y", "/x/../y"]) if whole else ():
        request = Request("https", host, 443, method, path)
        assert decide(united, request, addresses=["10.0.0.1"]) == decide(whole, request, addresses=["10.0.0.1"])


def test_a_rule_that_two_parts_have_counts_once_against_the_limit():
    half = [f"h{n}.example" for n in range(MAX_RULES // 2 + 1)]
    assert len(unite([compile_profile(half), compile_profile(half)]).allow) == len(half)
