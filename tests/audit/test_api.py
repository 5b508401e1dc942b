"""The trail through the API: who sees what (P7), pages, following, export, verify and metrics."""

import io
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from appliance.access import accounts, tokens, trail
from appliance.audit import chain, export, signatures
from appliance.audit.models import Event
from appliance.audit.search import Filters
from appliance.audit.walk import verify_export
from appliance.errors import Forbidden, Unauthenticated
from tests.accounts import make_caller
from tests.audit.support import denial, request, sql

MINE, THEIRS = "a" * 20, "b" * 20


@pytest.fixture
def work(agent, other_agent):
    """Ids by name. The operator cancels the agent's task, and the other agent is refused something about it."""
    events = {
        "mine": {"kind": "task.submitted", "actor": agent.name, "task": MINE},
        "theirs": {"kind": "task.submitted", "actor": other_agent.name, "task": THEIRS},
        "my request": request(actor=agent.name, task=MINE, secrets=["llm-key"]),
        "their request": denial(actor=other_agent.name, task=THEIRS),
        "cancelled": {"kind": "task.cancelled", "actor": "operator", "task": MINE},
        "their try": {"kind": "access.refused", "actor": other_agent.name, "task": MINE},
        "signin": {"kind": "signin.ok", "actor": "admin"},
    }
    return dict(zip(events, chain.append(events.values()), strict=True))


def seen(client, work, **query):
    ids = {event["id"] for event in client.get("events/", **query).json()["results"]}
    return [name for name, id in work.items() if id in ids]


def test_an_auditor_sees_everything(api, auditor, work):
    assert seen(api(auditor), work) == list(work)
    assert seen(api(auditor), work, secret="llm-key", since="1h") == ["my request"]


def test_an_owner_sees_its_own_events_and_all_of_its_tasks(api, agent, work):
    assert seen(api(agent), work) == ["mine", "my request"]
    assert seen(api(agent), work, after=0, verdict="denied") == []
    assert seen(api(agent), work, task=MINE) == ["mine", "my request", "cancelled", "their try"]
    readable = [name for name, id in work.items() if api(agent).get(f"events/{id}/").status_code == 200]
    assert readable == ["mine", "my request", "cancelled", "their try"]


@pytest.mark.parametrize("query", [{"task": MINE}, {"sandbox": MINE}, {"agent": "ci-bot"}, {"task": "c" * 20}])
def test_others_events_do_not_exist(api, other_agent, work, query):
    assert api(other_agent).get("events/", **query).status_code == 404
    assert api(other_agent).get("events/", after=0, **query).status_code == 404
    assert api(other_agent).get(f"events/{work['my request']}/").status_code == 404


def test_naming_ones_own_sandbox_does_not_open_anothers_task(api, other_agent, work):
    assert seen(api(other_agent), work, sandbox=THEIRS, task=MINE) == []


def test_a_new_account_does_not_inherit_the_events_of_its_name(api, system, work):
    accounts.delete(system, "agent", "ci-bot")
    heir = api(make_caller("ci-bot", "coder"))
    assert seen(heir, work) == []
    assert heir.get("events/", task=MINE).status_code == 404


def test_seeing_all_work_is_not_seeing_sign_ins_or_configuration(api, work):
    watcher = make_caller("watcher", {"permissions": ["work.view_all"]})
    assert seen(api(watcher), work) == [name for name in work if name != "signin"]
    assert api(watcher).get("events/", kind="config.changed").json()["results"] == []
    with pytest.raises(Forbidden):
        trail.history(watcher, "profile:coding")


@pytest.mark.parametrize("route", ["export", "status", "key", "reach", "verify"])
def test_the_rest_needs_a_permission_and_the_refusal_is_recorded(api, agent, route):
    assert api(agent).request("POST" if route == "verify" else "GET", f"events/{route}/").status_code == 403
    assert Event.objects.filter(kind="access.refused", actor="ci-bot").count() == 1


@pytest.mark.parametrize("start", [{}, {"after": 0}])
def test_pages_give_each_event_once(api, auditor, start):
    ids = chain.append([request()] * 7)
    found, page = [], api(auditor).get("events/", agent="bot", limit=3, **start).json()
    while True:
        found += [event["id"] for event in page["results"]]
        if not page["next"]:
            break
        page = api(auditor).get(page["next"]).json()
    assert found == (ids if start else ids[::-1])


def test_what_was_reached_comes_in_pages(api, auditor):
    chain.append([request(f"{name}.example") for name in "abc"])
    first = api(auditor).get("events/reach/", agent="bot", limit=2).json()
    assert [line["host"][0] for line in first["results"] + api(auditor).get(first["next"]).json()["results"]] == [
        *"cba"
    ]


def test_the_api_and_the_export_give_the_same_document(api, auditor, work):
    (exported,) = b"".join(export.stream(Filters(secret="llm-key"), "jsonl")).splitlines()
    assert api(auditor).get(f"events/{work['my request']}/").json() == json.loads(exported)


def test_a_wait_ends_with_the_first_matching_event(api, auditor, monkeypatch):
    coming = [request(), denial()]
    monkeypatch.setattr(trail.time, "sleep", lambda _: chain.append([coming.pop(0)]))
    (event,) = api(auditor).get("events/", after=chain.head(), wait=60, verdict="denied").json()["results"]
    assert event["host"] == "elsewhere.example"


def test_a_revoked_token_ends_a_wait_and_an_export(api, auditor, system, monkeypatch):
    monkeypatch.setattr(trail, "POLL", 0)
    pieces = trail.export_events(auditor, Filters(), "csv")
    monkeypatch.setattr(trail.time, "sleep", lambda _: tokens.revoke(system, auditor.token_id))
    assert api(auditor).get("events/", after=chain.head(), wait=60).status_code == 401
    with pytest.raises(Unauthenticated):
        next(pieces)


def test_an_export_is_recorded_and_verifies_with_the_served_key(api, auditor, signer, monkeypatch):
    monkeypatch.setattr(export.time, "sleep", lambda _: signer.tick())
    reply = api(auditor).get("events/export/")
    text = b"".join(reply.streaming_content)
    assert reply["Content-Disposition"].startswith("attachment")
    assert verify_export(io.BytesIO(text), signatures.public_key(api(auditor).get("events/key/").content)).ok
    assert json.loads(text.splitlines()[-1])["kind"] == "audit.exported"


def test_verify_names_the_first_bad_event(api, auditor, work):
    assert api(auditor).post("events/verify/").json()["ok"]
    sql("UPDATE audit_event SET verdict = 'allowed' WHERE id = %s", work["their request"])
    assert api(auditor).post("events/verify/").json()["first_bad"] == work["their request"]
    assert api(auditor).get("events/status/").json()["state"] == "broken"


def test_a_result_and_a_history_are_found(admin, work):
    result = chain.record("egress.result", task=MINE, request=work["my request"])
    assert trail.result_of(trail.event(admin, work["my request"])).id == result
    assert [event.detail["action"] for event in trail.history(admin, "profile:coding")] == ["created"]


@pytest.mark.parametrize(
    "query", [{"since": "soon"}, {"cursor": "9" * 30}, {"cursor": "²"}, {"after": "-1"}, {"agent": "\0"}, {"hots": "a"}]
)
def test_a_bad_query_is_a_400_that_names_the_field(api, auditor, query):
    reply = api(auditor).get("events/", **query)
    assert reply.status_code == 400
    assert next(iter(query)) in reply.json()["detail"]


@pytest.mark.parametrize("route", ["events", "denials"])
def test_a_huge_id_is_refused(api, auditor, route):
    assert api(auditor).get(f"{route}/{10**30}/").status_code in (400, 404)


def test_metrics_are_behind_a_token_and_count_requests(api, agent, auditor, work):
    assert (api().get("metrics/").status_code, api(agent).get("metrics/").status_code) == (401, 403)
    families = text_string_to_metric_families(api(auditor).get("metrics/").content.decode())
    values = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert values["fumehood_egress_requests_total", "denied"] == values["fumehood_denial_groups",] == 1
    assert values["fumehood_audit_events_total",] == chain.head()
    assert values["fumehood_sandboxes", "running"] == values["fumehood_audit_chain_broken",] == 0
