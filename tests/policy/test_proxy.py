"""Which way a request goes at a site with a proxy, and when its name must be resolved."""

import pytest

from appliance.errors import Invalid
from appliance.policy import Site, compile_profile, decide, parse_narrowing, request_from_url
from appliance.policy.proxy import parse_proxy

PUBLIC, INSIDE = "93.184.216.34", "10.1.2.3"
SECTION = {"url": "http://proxy.corp.example:3128", "direct": ["*.corp.example", "10.0.0.0/8"]}


def way(url, allow, addresses=None, deny=(), narrowing=None, **section):
    site = Site(hosts={"fixed.example": INSIDE}, proxy=parse_proxy(SECTION | section))
    profile = compile_profile(allow, deny, networks=["10.0.0.0/8"])
    decision = decide(profile, request_from_url(url), site, (), narrowing, addresses)
    return decision.reason or ("lookup" if decision.needs_lookup else decision.via)


@pytest.mark.parametrize(
    ("url", "allow", "addresses", "expected"),
    [
        ("api.example", "api.example", None, "proxy"),
        ("api.example", "api.example", [INSIDE], "proxy"),  # An answer that another request fetched changes nothing.
        ("tcp://db.example:5432", "tcp://db.example:5432", None, "proxy"),
        ("fixed.example", "fixed.example", None, "direct"),
        ("git.corp.example", "git.corp.example", None, "lookup"),
        ("git.corp.example", "git.corp.example", [INSIDE], "direct"),
        (INSIDE, INSIDE, None, "direct"),
        (PUBLIC, "https://*", None, "proxy"),
        ("192.168.0.1", "https://*", None, "forbidden_address"),
        ("169.254.169.254", "169.254.169.254", None, "forbidden_address"),
        ("a.docs.example", "*.docs.example", None, "lookup"),
        ("a.docs.example", "*.docs.example", [PUBLIC], "proxy"),
        ("a.docs.example", "*.docs.example", [INSIDE], "direct"),
        ("a.docs.example", "*.docs.example", [PUBLIC, "169.254.169.254"], "forbidden_address"),
    ],
)
def test_the_way(url, allow, addresses, expected):
    assert way(url, [allow], addresses) == expected


def test_trust_addresses_leaves_a_wildcards_names_to_the_proxy_but_no_address():
    assert way("a.docs.example", ["*.docs.example"], trust_addresses=True) == "proxy"
    assert way("192.168.0.1", ["https://*"], trust_addresses=True) == "forbidden_address"


@pytest.mark.parametrize(
    "limit",
    [
        {"deny": [PUBLIC]},
        {"narrowing": parse_narrowing(deny=["93.184.0.0/16"])},
        {"narrowing": parse_narrowing(allow=["93.185.0.0/16"])},
    ],
)
def test_a_limit_on_addresses_needs_the_name_resolved_or_denies_it(limit):
    def outcome(addresses):
        return way("api.example", ["api.example"], addresses, trust_addresses=True, **limit)

    assert [outcome(None), outcome([]), outcome(["93.185.0.1"])] == ["lookup", "forbidden_address", "proxy"]
    assert {outcome([PUBLIC]), outcome(["93.185.0.1", PUBLIC])} <= {"denied_by_rule", "not_allowed"}


def test_a_limit_that_cannot_apply_needs_no_lookup():
    assert way("api.example", ["api.example"], deny=[f"{PUBLIC}:5432"]) == "proxy"
    assert way("api.example", ["api.example"], narrowing=parse_narrowing(["api.example", "10.0.0.0/8"])) == "proxy"


@pytest.mark.parametrize(
    ("section", "said"),
    [
        ({"url": "proxy.corp.example:3128"}, "must begin with http://"),
        ({"url": "socks5://proxy.corp.example"}, "must begin with http://"),
        ({"url": "http://me:hunter2@proxy.corp.example"}, "cannot carry a login"),
        ({"url": "http://wpad.corp.example/proxy.pac"}, "PAC file"),
        ({"direct": ["a.example"]}, "url: must begin"),
        (SECTION | {"direct": [".corp.example"]}, r"direct\[0\].*\*.corp.example"),
        (SECTION | {"direct": ["0.0.0.0/0"]}, "nothing for the proxy"),
    ],
)
def test_a_section_that_cannot_work_is_refused_with_its_cause(section, said):
    with pytest.raises(Invalid, match=said) as refused:
        parse_proxy(section)
    assert "hunter2" not in str(refused.value)
