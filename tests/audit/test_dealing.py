"""Allowing and muting take off the list exactly what the rule deals with, and the list names the true cause."""

import pytest

from appliance import policy
from appliance.audit import chain
from appliance.egress import grants, inbox, profiles, replay
from tests.audit.support import denial, request
from tests.console.support import Console, words

pytestmark = pytest.mark.usefixtures("coder")


def listed(admin, **filters):
    return sorted(group.host for group in inbox.groups(admin, **filters))


def only(admin, **fields):
    chain.append([denial(**fields)])
    return inbox.groups(admin)[0]


@pytest.mark.parametrize(
    ("action", "rule"),
    [("allow", "elsewhere.example"), ("allow", "http://elsewhere.example:8443"), ("mute", "other.example")],
)
def test_a_rule_for_another_destination_is_refused(api, admin, action, rule):
    group, before = only(admin, port=8443), grants.stored("coding").document
    reply = api(admin).post(f"denials/{group.id}/{action}/", {"rule": rule})
    assert reply.status_code == 400 and "does not cover these requests" in reply.json()["detail"]
    page = Console(admin).post(f"denials/{group.id}/{action}/", rule=rule)
    assert "does not cover these requests" in words(page) and f'value="{rule}"' in page.content.decode()
    assert (inbox.groups(admin), grants.stored("coding").document) == ([group], before)


@pytest.mark.parametrize("action", ["allow", "mute"])
@pytest.mark.parametrize("rule", ["POST https://elsewhere.example", "https://elsewhere.example/pkg/a"])
def test_a_rule_for_a_part_is_added_and_the_group_stays(api, admin, action, rule):
    chain.append([denial(path="/pkg/a")])
    group = only(admin, path="/pkg/b")
    reply = api(admin).post(f"denials/{group.id}/{action}/", {"rule": rule}).json()
    assert (reply["added"], reply["cleared"], inbox.count(admin)) == ([rule], 0, 1)
    assert "does not cover all" in reply["warnings"][0]


@pytest.mark.parametrize("action", ["allow", "mute"])
def test_a_wildcard_clears_every_group_that_it_deals_with(admin, action):
    profiles.save(admin, "wider", {"include": ["coding"]})
    chain.append(
        [
            denial("b.vendor.test"),
            denial("included.vendor.test", profile="wider"),
            denial("unrelated.vendor.test", profile="none"),
            denial("barred.vendor.test", reason="denied_by_rule"),
            denial("notvendor.test"),
        ]
    )
    outcome = getattr(inbox, action)(admin, only(admin, host="a.vendor.test").id, "*.vendor.test")
    left = ["barred.vendor.test"] * (action == "allow") + ["notvendor.test", "unrelated.vendor.test"]
    assert (listed(admin), outcome.cleared, outcome.warnings) == (left, 6 - len(left), [])


def test_an_allow_rule_does_not_clear_what_a_deny_rule_stops(admin):
    outcome = inbox.allow(admin, only(admin, reason="denied_by_rule").id, "elsewhere.example")
    assert inbox.count(admin) == 1 and "deny beats allow" in outcome.warnings[0]


@pytest.mark.parametrize("allowed", [[], ["elsewhere.example"]])
def test_no_rule_is_suggested_for_the_sandboxs_own_narrowing(admin, allowed):
    asked, closed = policy.request_from_url("elsewhere.example"), policy.parse_narrowing(deny_all=True)
    decision = policy.decide(policy.compile_profile(allowed), asked, narrowing=closed)
    group = only(admin, reason=decision.reason, detail={"why": decision.why})
    assert (group.rule, group.reasons) == ("", ["narrowed"]) and "network options" in group.note
    assert replay.replay(admin, "coding", {"allow": ["elsewhere.example"]}).changes == []
    assert only(admin, path="/pkg").rule == "GET https://elsewhere.example/pkg"


@pytest.mark.parametrize("profile", ["coding", "public"])
def test_a_client_that_does_not_trust_the_ca_is_named(admin, profile):
    why = "the TLS handshake failed (TLSV1_ALERT_UNKNOWN_CA); the client may not trust the appliance's CA"
    group = only(admin, profile=profile, reason="malformed", method="", path="", detail={"why": why})
    assert "CA file of its own" in group.note and "understood" not in group.note


def test_a_tunnel_deals_with_a_client_that_pins(admin):
    group = only(admin, reason="malformed", method="", detail={"why": "it does not trust the appliance's CA"})
    assert inbox.allow(admin, group.id, "tcp://elsewhere.example:443").cleared == 1


@pytest.mark.parametrize(
    ("typed", "hosts"),
    [("VENDOR", ["a.vendor.test"]), ("cod", ["a.vendor.test"]), ("night other", ["other.example"]), ("%", [])],
)
def test_part_of_a_name_is_found(api, admin, typed, hosts):
    chain.append([denial("a.vendor.test"), denial("other.example", profile="none", actor="nightly")])
    assert [group["host"] for group in api(admin).get("denials/", q=typed).json()["results"]] == hosts
    assert [group.host for group in Console(admin).get("denials/", q=typed).context["page"].rows] == hosts


def test_a_review_says_how_many_had_been_denied(admin):
    chain.append([denial()] * 2 + [request("elsewhere.example")] * 5)
    profiles.add_rule(admin, "coding", "allow", "elsewhere.example")
    console = Console(admin)
    page = console.post("profiles/coding/edit/", version=grants.stored("coding").version, allow="")
    assert "7 that the saved rules allow would be denied (2 of them were denied at the time)" in words(page)


def test_a_rule_that_can_never_match_is_warned_of_before_and_after_saving(admin):
    console, deny = Console(admin), "GIT-PUSH https://git.corp.example/app.git/refs/heads/main"
    fields = {"version": grants.stored("coding").version, "deny": deny}
    review = console.post("profiles/coding/edit/", **fields)
    assert "never match" in words(review)
    saved = console.post("profiles/coding/edit/", **fields, reviewed=review.context["form"].data["reviewed"])
    assert saved.status_code == 302
    assert [words(console.get("profiles/coding/")).count("never match") for _ in range(2)] == [2, 1]
