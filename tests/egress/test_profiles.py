"""Profiles: includes, built-ins, versions, events and deletion."""

import pytest

from appliance.access.changes import NEW
from appliance.audit.models import Event
from appliance.egress import grants, profiles
from appliance.errors import Conflict, Forbidden, Invalid
from appliance.site import sections
from appliance.store import generation
from tests.accounts import make_caller
from tests.egress.support import save_profiles


def allowed(name):
    return [rule.text for rule in grants.profile(name).compiled.allow]


def test_the_built_in_profiles(admin):
    assert (allowed("none"), allowed("registries"), allowed("public")) == ([], [], ["https://*", "http://*"])
    for name in ("none", "registries", "public"):
        with pytest.raises(Conflict, match="built in"):
            profiles.save(admin, name, {"allow": ["a.example"]})
        with pytest.raises(Conflict, match="built in"):
            profiles.delete(admin, name)
    with pytest.raises(Conflict, match="built in"):
        profiles.save(admin, "None", {"allow": ["a.example"]})


def test_include_unites_rules_and_networks_and_follows_changes(admin):
    base = {"allow": ["a.example"], "deny": ["d.example"], "mute": ["m.example"], "networks": ["10.0.0.0/8"]}
    profiles.save(admin, "base", {**base, "env": {"A": "1"}, "stop_after_denials": 3})
    profiles.save(admin, "middle", {"include": ["base"]})
    profiles.save(admin, "top", {"include": ["middle", "base"], "allow": ["t.example"]})
    top = grants.profile("top")
    assert allowed("top") == ["https://t.example", "https://a.example"]
    assert [len(part) for part in (top.compiled.deny, top.compiled.mute, top.compiled.networks)] == [1, 1, 1]
    assert (top.env, top.stop_after_denials) == ({}, None)

    profiles.save(admin, "base", {})
    assert allowed("top") == ["https://t.example"]


def test_a_cycle_is_refused(admin):
    save_profiles(admin, {"a": {}, "b": {"include": ["a"]}, "c": {"include": ["b"]}})
    with pytest.raises(Invalid, match="cycle: a -> c -> b -> a"):
        profiles.save(admin, "a", {"include": ["c"]})


def test_a_tunnel_cannot_get_beside_an_http_rule_through_an_include_or_a_mirror(admin):
    profiles.save(admin, "inner", {})
    profiles.save(admin, "outer", {"include": ["inner", "registries"], "allow": ["tcp://db.example:443"]})
    with pytest.raises(Invalid, match='would break profile "outer"'):
        profiles.save(admin, "inner", {"allow": ["db.example"]})
    with pytest.raises(Invalid, match='would break profile "outer"'):
        sections.save(admin, "mirrors", {"npm": {"url": "https://db.example/"}})
    with pytest.raises(Invalid, match="include: the tunnel"):
        profiles.save(admin, "third", {"include": ["outer"], "allow": ["db.example"]})
    assert allowed("outer") == ["tcp://db.example:443"]


def test_ten_thousand_rules_fit_and_one_more_does_not(admin):
    rules = [f"h{n}.example" for n in range(10_000)]
    profiles.save(admin, "big", {"allow": rules})
    for document in ({"allow": [*rules, "x.example"]}, {"include": ["big"], "deny": ["x.example"]}):
        with pytest.raises(Invalid, match="10,000"):
            profiles.save(admin, "bigger", document)


def test_a_change_is_an_event_with_before_and_after(admin):
    profiles.save(admin, "docs", {"allow": ["get A.Example"]})
    before = generation.current()
    profiles.add_rule(admin, "docs", "allow", "b.example")
    event = Event.objects.latest("id")
    assert (event.kind, event.subject, event.actor) == ("config.changed", "profile:docs", "admin")
    assert event.detail["before"]["allow"] == ["GET https://a.example"]
    assert event.detail["after"]["allow"] == ["GET https://a.example", "https://b.example"]
    assert generation.current() > before


def test_two_editors_do_not_overwrite_each_other(admin):
    profiles.save(admin, "docs", {}, NEW)
    with pytest.raises(Conflict, match="already exists"):
        profiles.save(admin, "docs", {}, NEW)
    version = profiles.get(admin, "docs").version
    profiles.save(admin, "docs", {"allow": ["first.example"]}, version)
    with pytest.raises(Conflict, match="was changed"):
        profiles.save(admin, "docs", {"allow": ["second.example"]}, version)
    with pytest.raises(Conflict, match="was changed"):
        profiles.delete(admin, "docs", version)
    assert allowed("docs") == ["https://first.example"]
    profiles.delete(admin, "docs")
    with pytest.raises(Conflict, match="was deleted"):
        profiles.save(admin, "docs", {}, version)


def test_a_profile_in_use_is_not_deleted(admin, coder):
    profiles.save(admin, "wider", {"include": ["coding"]})
    with pytest.raises(Conflict, match='in use by role "coder", profile "wider"'):
        profiles.delete(admin, "coding")


def test_an_agent_cannot_edit_the_rules_that_it_runs_under(admin):
    save_profiles(admin, {"inner": {}, "own": {"include": ["inner"]}})
    agent = make_caller("editor", {"permissions": ["tasks.submit", "profiles.manage"], "profiles": ["own"]})
    for name in ("own", "inner"):
        with pytest.raises(Forbidden, match='changes profile "own"'):
            profiles.save(agent, name, {"allow": ["a.example"]})
    assert allowed("own") == []
    assert profiles.save(agent, "other", {"include": ["own"]})


def test_a_preview_saves_nothing(admin, coder):
    assert len(profiles.preview("coding", {"include": ["public"]}).compiled.allow) == 2
    assert allowed("coding") == ["https://llm.corp.example/v1"]
