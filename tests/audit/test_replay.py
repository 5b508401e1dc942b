"""Replay shows what an edit would change before it is saved, and unused rules are listed."""

from datetime import UTC, datetime, timedelta

import pytest

from appliance.audit import chain
from appliance.egress import profiles, replay
from tests.audit.support import denial, request

LLM, GIT, WIKI = "https://llm.example/v1", "GIT-FETCH https://git.example", "https://wiki.example"


@pytest.fixture(autouse=True)
def traffic(system):
    profiles.save(system, "coding", {"allow": [LLM, GIT, WIKI], "deny": ["hr.example", "ads.example"]})
    profiles.save(system, "wider", {"include": ["coding"]})
    fetch = request("git.example", path="/app/info/refs", rule=GIT, detail={"git": "GIT-FETCH"})
    chain.append([fetch], now=datetime.now(UTC) - timedelta(days=40))
    chain.append(
        [
            *[request("llm.example", path="/v1/chat", method="POST", rule=LLM)] * 2,
            request("llm.example", path="/v1/models", rule=LLM),
            request("llm.example", path="/v1/chat", method="POST", rule=LLM, profile="wider", actor="other"),
            request("llm.example", path="/v1/chat", method="POST", profile="public"),
            denial("docs.example", count=5),
            denial("docs.example", reason="host_mismatch"),
            denial("hr.example", reason="denied_by_rule", rule="hr.example"),
        ]
    )


def test_an_edit_shows_what_it_breaks_first_and_saves_nothing(api, admin):
    before = profiles.get(admin, "coding").document
    edit = {"allow": [f"GET {LLM}", GIT, "docs.example"], "deny": ["hr.example"]}
    result = api(admin).post("profiles/coding/replay/", edit).json()
    assert (result["newly_denied"], result["newly_allowed"], result["complete"]) == (3, 5, True)
    assert [(c["profile"], c["method"], c["url"], c["after"], c["count"], c["agents"]) for c in result["changes"]] == [
        ("coding", "POST", "https://llm.example/v1/chat", "denied", 2, ["bot"]),
        ("wider", "POST", "https://llm.example/v1/chat", "denied", 1, ["other"]),
        ("coding", "GET", "https://docs.example/", "allowed", 5, ["bot"]),
    ]
    assert profiles.get(admin, "coding").document == before


def test_the_same_rules_change_nothing(admin):
    assert replay.replay(admin, "coding", profiles.get(admin, "coding").document) == replay.Replay()


def test_git_and_deny_rules_are_replayed(admin):
    (change,) = replay.replay(admin, "coding", {"allow": [LLM, GIT], "deny": ["GIT-FETCH *.example"]}).changes
    assert (change.method, change.reason) == ("GIT-FETCH", "denied_by_rule")


def test_it_says_when_it_could_not_look_at_everything(admin, monkeypatch):
    monkeypatch.setattr(replay, "MOST_REQUESTS", 2)
    assert not replay.replay(admin, "coding", {"allow": [GIT], "deny": ["hr.example"]}).complete


def test_a_bad_rule_is_placed(api, admin):
    reply = api(admin).post("profiles/coding/replay/", {"allow": [LLM, "*.com"]})
    assert (reply.status_code, reply.json()["errors"][0]["field"]) == (400, "allow[1]")


def test_unused_rules(api, auditor):
    unused = api(auditor).get("profiles/coding/unused-rules/").json()
    assert (unused["allow"], unused["deny"]) == ([WIKI], ["ads.example"])
    assert api(auditor).get("profiles/coding/unused-rules/", since="30d").json()["allow"] == [GIT, WIKI]
    assert api(auditor).get("profiles/codign/unused-rules/").status_code == 404


def test_an_agent_may_do_neither(api, agent):
    assert api(agent).post("profiles/coding/replay/", {}).status_code == 403
    assert api(agent).get("profiles/coding/unused-rules/").status_code == 403
