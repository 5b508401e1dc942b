"""What is deleted and made again under its name starts with a clean record, and the old record stays."""

from importlib import import_module

import pytest
from django.apps import apps
from django.db import connection

from appliance.access import accounts, trail
from appliance.audit import chain, summaries, tallies
from appliance.audit.models import DeletedName
from appliance.egress import inbox, profiles, replay
from tests.accounts import make_caller
from tests.audit.support import denial, request
from tests.console.support import Console, words

pytestmark = pytest.mark.usefixtures("coder")


@pytest.fixture(params=[1, 5000])
def reborn(request, monkeypatch, admin, coder):
    """The agent `twin` twice, with each event tallied alone, and all together."""
    monkeypatch.setattr(tallies, "STEP", request.param)
    live_twice(admin)
    tallies.catch_up()


def live_twice(admin):
    accounts.save(admin, "agent", "twin", {"role": "coder"})
    chain.append([request("old.example", actor="twin"), *[request(actor="twin", secrets=["key"])] * 3])
    accounts.delete(admin, "agent", "twin")
    accounts.save(admin, "agent", "twin", {"role": "coder"})
    chain.append([request(actor="twin", secrets=["key"])])


def test_an_agent_has_only_its_own_traffic(api, admin, reborn):
    reply = api(admin).get("events/reach/", agent="twin").json()
    assert [(line["host"], line["count"]) for line in reply["results"]] == [("api.corp.example", 1)]
    assert "earlier agent" in reply["notes"][0]


def test_its_page_and_the_links_on_it_show_only_its_own(admin, reborn):
    console = Console(admin)
    page = console.get("agents/twin/")
    assert "api.corp.example" in words(page) and "old.example" not in words(page)
    assert [event.detail["action"] for event in page.context["history"]] == ["created"]
    assert "agent=twin&amp;since=" in page.content.decode()
    assert len(console.get("audit/", agent="twin", since=page.context["since"]).context["page"].rows) == 1


def test_the_earlier_agent_stays_on_record(api, admin, reborn):
    lines = api(admin).get("events/reach/", secret="key").json()["results"]
    assert [(line["count"], line["earlier_agent"]) for line in lines] == [(1, False), (3, True)]
    assert len(api(admin).get("events/", agent="twin").json()["results"]) == 5


def test_an_agent_that_is_only_deleted_keeps_its_traffic(api, admin, reborn):
    accounts.delete(admin, "agent", "twin")
    reply = api(admin).get("events/reach/", agent="TWIN").json()
    assert (len(reply["results"]), reply["notes"]) == (1, ['the agent or user "twin" has been deleted'])


def test_an_agent_does_not_inherit_from_a_user(admin):
    make_caller("twin", "coder", "user")
    chain.append([request(actor="twin")])
    accounts.delete(admin, "user", "twin")
    accounts.save(admin, "agent", "twin", {"role": "coder"})
    assert trail.reached(admin, agent="twin") == []


def test_a_profile_inherits_no_use_of_rules_and_no_denials(admin):
    document = {"allow": ["https://api.corp.example"]}
    profiles.save(admin, "twin", document)
    chain.append([request(profile="twin", rule="https://api.corp.example"), denial(profile="twin")])
    assert (replay.unused_rules(admin, "twin").allow, inbox.count(admin)) == ([], 1)
    profiles.delete(admin, "twin")
    profiles.save(admin, "twin", document)
    assert (replay.unused_rules(admin, "twin").allow, inbox.count(admin)) == (document["allow"], 0)
    chain.append([request(profile="twin")])
    assert replay.replay(admin, "twin", {}).newly_denied == 1


def test_a_secret_inherits_no_use(admin):
    chain.append([request(secrets=["key", "other"])])
    for action in ("deleted", "created"):
        chain.record("config.changed", subject="secret:key", detail={"action": action, "after": None})
    assert (list(summaries.secrets_last_used()), trail.reached(admin, secret="key")) == (["other"], [])


def test_the_migration_finds_the_names_that_changed_hands_before_it(reborn):
    tallied = list(DeletedName.objects.values_list())
    DeletedName.objects.all().delete()
    import_module("appliance.audit.migrations.0002_deleted_names").find_deleted_names(apps, connection.schema_editor())
    assert list(DeletedName.objects.values_list()) == tallied != []
