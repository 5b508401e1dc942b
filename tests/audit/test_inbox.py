"""Denials come grouped with the narrowest rule, and only a person with the permission acts on them."""

import pytest

from appliance import policy
from appliance.audit import chain
from appliance.audit.models import Event
from appliance.egress import grants, inbox
from tests.accounts import make_caller
from tests.audit.support import denial

pytestmark = pytest.mark.usefixtures("coder")


def decide(url, method="GET"):
    return policy.decide(grants.profile("coding").compiled, policy.request_from_url(url, method))


@pytest.fixture
def group(api, admin):
    chain.append([denial(path="/pkg/a"), denial(path="/pkg/b/c", actor="other", method="HEAD", count=3)])
    (group,) = api(admin).get("denials/").json()["results"]
    return group


def test_a_group_says_what_who_and_how_often(group):
    assert (group["profile"], group["destination"]) == ("coding", "https://elsewhere.example")
    assert (group["count"], group["agents"]) == (4, ["bot", "other"])
    assert group["rule"] == "GET,HEAD https://elsewhere.example/pkg"


@pytest.mark.parametrize(
    ("denials", "rule"),
    [
        ([{"path": "/one/file.txt"}], "GET https://elsewhere.example/one/file.txt"),
        ([{"path": "/team"}, {"path": "/teams"}], "GET https://elsewhere.example"),
        ([{"scheme": "http", "port": 8080, "host": "fd00::1"}], "GET http://[fd00::1]:8080"),
        ([{"scheme": "tcp", "port": 5432, "method": "", "path": ""}], "tcp://elsewhere.example:5432"),
        ([{"method": "PSOT"}, {"method": "PUT"}], "PUT https://elsewhere.example"),
        ([{"method": "LIST"}], "LIST https://elsewhere.example"),
        (
            [
                {"path": "/team/app.git/info/refs", "detail": {"git": "GIT-FETCH"}},
                {"path": "/team/app.git/git-upload-pack", "method": "POST", "detail": {"git": "GIT-FETCH"}},
            ],
            "GIT-FETCH https://elsewhere.example/team/app.git",
        ),
        ([{"reason": "denied_by_rule"}], ""),
        ([{"method": "PSOT"}], ""),
    ],
)
def test_the_suggested_rule(admin, denials, rule):
    chain.append([denial(**fields) for fields in denials])
    (group,) = inbox.groups(admin)
    assert (group.rule, bool(group.note)) == (rule, not rule)


def test_what_no_rule_would_answer_does_not_widen_the_suggestion(admin):
    chain.append([denial(reason="denied_by_rule", method="DELETE", path="/admin"), denial(path="/pkg/a")])
    assert inbox.groups(admin)[0].rule == "GET https://elsewhere.example/pkg/a"


def test_allowing_adds_the_rule_and_says_who_did(api, admin, group):
    reply = api(admin).post(f"denials/{group['id']}/allow/").json()
    assert reply == {"profile": "coding", "added": [group["rule"]], "cleared": 1, "warnings": []}
    assert decide("https://elsewhere.example/pkg/a").allowed
    assert not decide("https://elsewhere.example/pkg/a", "POST").allowed
    event = Event.objects.get(kind="denial.allowed")
    assert (event.actor, event.rule) == ("admin", group["rule"])
    assert api(admin).post(f"denials/{group['id']}/allow/").status_code == 404


def test_a_bad_rule_changes_nothing(api, admin, group):
    assert api(admin).post(f"denials/{group['id']}/allow/", {"rule": "*.com"}).status_code == 400
    assert api(admin).get(f"denials/{group['id']}/").json() == group


def test_muting_keeps_denying(api, admin, group):
    assert api(admin).post(f"denials/{group['id']}/mute/").status_code == 200
    decision = decide("https://elsewhere.example/other", "POST")
    assert (decision.allowed, decision.muted, inbox.count(admin)) == (False, True, 0)


def test_a_dismissed_group_starts_afresh_with_the_next_denial(api, admin, group):
    assert api(admin).post(f"denials/{group['id']}/dismiss/").status_code == 204
    assert inbox.count(admin) == 0
    chain.append([denial()])
    (again,) = inbox.groups(admin)
    assert (again.count, again.id == group["id"]) == (1, False)


@pytest.mark.parametrize("action", ["allow", "mute", "dismiss"])
def test_no_agent_and_no_auditor_can_act(api, admin, agent, auditor, group, action):
    for caller in (agent, auditor, make_caller("mighty", "admin", "agent")):
        assert api(caller).post(f"denials/{group['id']}/{action}/").status_code == 403
    assert api(agent).get("denials/").status_code == 403
    assert (inbox.count(auditor), Event.objects.filter(kind="access.refused").count()) == (1, 4)


def test_a_built_in_profile_is_not_widened(api, admin):
    chain.append([denial(profile="none")])
    (group,) = inbox.groups(admin)
    assert "built in" in group.note
    assert api(admin).post(f"denials/{group.id}/allow/").status_code == 409


def test_pages_and_the_profile_filter(api, admin):
    chain.append([denial("a.example"), denial("b.example"), denial("c.example"), denial(profile="none")])
    first = api(admin).get("denials/", profile="coding", limit=2).json()
    pages = first["results"] + api(admin).get(first["next"]).json()["results"]
    assert [group["host"] for group in pages] == ["c.example", "b.example", "a.example"]
