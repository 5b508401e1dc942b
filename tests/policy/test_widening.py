"""Whether new network options let more through than the old ones."""

from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from appliance.policy.narrowing import parse_narrowing, widening

ENTRIES = [
    "a.example",
    "x.a.example",
    "*.a.example",
    "*.example",
    "b.test",
    "*",
    "10.0.0.0/8",
    "10.1.0.0/16",
    "fd00::/8",
]
HOSTS = ["a.example", "x.a.example", "y.a.example", "c.example", "b.test", "d.test"]
ADDRESSES = ["10.1.0.1", "10.2.0.1", "192.0.2.1", "fd00::1", "64:ff9b::a01:1"]
PLACES = st.lists(st.sampled_from(ENTRIES), max_size=2)
OPTIONS = st.builds(parse_narrowing, PLACES, PLACES, st.booleans())


def passes(narrowing):
    pairs = product(HOSTS, ADDRESSES)
    return {
        one for one in pairs if not narrowing or (narrowing.permits_name(one[0]) and narrowing.permits_address(*one))
    }


@settings(max_examples=600, derandomize=True, deadline=None)
@given(OPTIONS, OPTIONS)
def test_what_is_accepted_lets_nothing_more_through(old, new):
    assert widening(old, new) or passes(new) <= passes(old)
    assert not widening(old, old)


@pytest.mark.parametrize(
    ("old", "new", "answer"),
    [
        ({}, {"deny": ["a.example"]}, ""),
        ({"allow": ["*.example", "10.0.0.0/8"]}, {"allow": ["a.example", "10.1.0.0/16"]}, ""),
        ({"deny": ["a.example", "10.0.0.0/8"]}, {"deny_all": True}, ""),
        ({"deny": ["a.example"]}, {"allow": ["b.example"]}, ""),
        ({"deny": ["a.example"]}, {"deny": ["*.example"]}, ""),
        ({"deny_all": True}, {}, "allow all that the profile does"),
        ({"allow": ["a.example"]}, {"allow": ["*.example"]}, "allow *.example"),
        ({"allow": ["10.1.0.0/16"]}, {"allow": ["10.0.0.0/8"]}, "allow 10.0.0.0/8"),
        ({"deny": ["a.example"]}, {"deny": ["b.example"]}, "no longer deny a.example"),
        ({"deny": ["a.example"]}, {"allow": ["10.0.0.0/8"]}, "no longer deny a.example"),
        ({"deny": ["*.example"]}, {"allow": ["a.example"]}, "no longer deny *.example"),
        ({"deny": ["10.0.0.0/8"]}, {"allow": ["a.example"]}, "no longer deny 10.0.0.0/8"),
    ],
)
def test_it_names_what_would_open(old, new, answer):
    assert widening(parse_narrowing(**old), parse_narrowing(**new)) == answer
