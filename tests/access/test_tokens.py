"""Tokens: hashed, shown once, expiring, revocable and held to a rate."""

from datetime import timedelta

import pytest
from django.utils import timezone

from appliance.access import tokens
from appliance.access.authentication import Buckets, authenticate
from appliance.access.models import Token
from appliance.audit.models import Event
from appliance.errors import Forbidden, NotFound, Unauthenticated
from tests.accounts import make_caller
from webui.api import reading


def test_a_token_is_shown_once_and_stored_nowhere(api, admin, agent):
    created = api(admin).post("tokens/", {"account": "ci-bot", "label": "next"}).json()
    secret_part = created["token"].removeprefix(f"fh_{created['id']}")
    assert len(secret_part) == 52
    assert authenticate(created["token"]).name == "ci-bot"
    kept = [Token.objects.values(), Event.objects.values(), api(admin).get("tokens/").json()["results"]]
    assert secret_part not in str(list(map(list, kept)))


def test_rotation_leaves_the_other_token_working(admin, agent):
    _, second = tokens.create(admin, "ci-bot")
    assert agent.still_valid()
    tokens.revoke(admin, agent.token_id)
    assert not agent.still_valid()
    with pytest.raises(Unauthenticated, match="revoked"):
        authenticate(agent.token)
    assert authenticate(second).name == "ci-bot"


@pytest.mark.parametrize(("route", "body"), [("tokens/", {"account": "admin"}), ("site/apply/", b"profiles: {a: }")])
def test_a_token_that_is_revoked_while_its_body_arrives_does_nothing(api, system, admin, monkeypatch, route, body):
    def late(*arguments, chunks=reading.chunks):
        tokens.revoke(system, admin.token_id)
        return chunks(*arguments)

    monkeypatch.setattr(reading, "chunks", late)
    assert api(admin).post(route, body).status_code == 401
    assert Event.objects.latest("id").kind == "token.revoked"


def test_a_token_expires(admin):
    token, text = tokens.create(admin, "admin", expires_in=3600)
    caller = authenticate(text)
    assert token.expires_at - token.created_at == pytest.approx(timedelta(hours=1), abs=timedelta(seconds=30))
    Token.objects.filter(id=token.id).update(expires_at=timezone.now())
    assert not caller.still_valid()
    with pytest.raises(Unauthenticated, match="expired"):
        authenticate(text)


def test_a_token_cannot_renew_itself(admin, agent, auditor):
    with pytest.raises(Forbidden):
        tokens.create(agent, "ci-bot")
    visitor = authenticate(tokens.create(auditor, "auditor", expires_in=3600)[1])
    for seconds in (None, 7200):
        with pytest.raises(Forbidden, match="lasts longer"):
            tokens.create(visitor, "auditor", expires_in=seconds)
    assert tokens.create(visitor, "auditor", expires_in=60)[0].state == "active"


def test_an_agent_sees_and_revokes_only_its_own(agent, other_agent):
    assert [token.id for token in tokens.visible(agent)] == [agent.token_id]
    with pytest.raises(NotFound):
        tokens.revoke(agent, other_agent.token_id)
    assert tokens.revoke(agent, agent.token_id).state == "revoked"


def test_last_use_costs_one_write_a_minute(agent, django_assert_num_queries):
    assert Token.objects.get(id=agent.token_id).last_used_at is None
    authenticate(agent.token)
    assert Token.objects.get(id=agent.token_id).last_used_at is not None
    with django_assert_num_queries(1):
        authenticate(agent.token)


def test_the_prefix_that_older_e2b_clients_demand_is_accepted(agent):
    assert authenticate(agent.token.replace("fh_", "e2b_")).token_id == agent.token_id


def test_near_misses_are_refused(agent):
    stored = Token.objects.get(id=agent.token_id).digest
    wrong_end = agent.token[:-1] + ("1" if agent.token.endswith("0") else "0")
    for text in ("", "fh_", agent.token[:-1], wrong_end, f"fh_{stored}", "fh_\0", "\ud800"):
        with pytest.raises(Unauthenticated):
            authenticate(text)


def test_a_dead_token_is_recorded_without_flooding_the_trail(admin, agent):
    tokens.revoke(admin, agent.token_id)
    for _ in range(20):
        with pytest.raises(Unauthenticated):
            authenticate(agent.token, "192.0.2.7")
    [event] = Event.objects.filter(kind="token.refused")
    assert (event.actor, event.token, event.source) == ("ci-bot", agent.token_id, "192.0.2.7")


def test_each_token_has_its_own_rate(api, admin):
    slow = make_caller("slow", {"limits": {"requests_per_minute": 2}})
    replies = [api(slow).get("me/") for _ in range(4)]
    assert [reply.status_code for reply in replies] == [200, 200, 429, 429]
    assert 1 <= int(replies[2]["Retry-After"]) <= 30
    assert "2 requests_per_minute" in replies[2].json()["detail"]
    assert Event.objects.filter(kind="access.refused", actor="slow").count() == 1

    slow.token = tokens.create(admin, "slow")[1]
    assert api(slow).get("me/").status_code == 200


def test_a_bucket_refills_by_the_time_that_it_names():
    buckets = Buckets()
    assert [buckets.take("a", 2, 100) for _ in range(3)] == [0, 0, 30]
    assert buckets.take("a", 2, 115) == 15
    assert buckets.take("a", 2, 130) == 0
    assert [buckets.take("a", 2, 9000) for _ in range(3)] == [0, 0, 30]
