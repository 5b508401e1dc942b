"""Signed URLs, as the SDK makes them. No VM: a request that passes every check finds that the guest is away."""

import pytest
from django.test import Client
from django.utils import timezone
from e2b.sandbox.signature import get_signature

from appliance.access import tokens
from appliance.access.callers import Caller
from appliance.access.models import Token
from appliance.sandboxes import lifecycle
from appliance.sandboxes.models import Image
from tests.sandboxes.support import running
from webui.e2b import access, signatures

PASSED = 503


@pytest.fixture
def ids(agent):
    Image.objects.create(name="base", digest="sha256:" + "0" * 64, size=1)
    return [running(agent).id for _ in range(2)]


def signed(caller, id, path="a b+c&é", operation="read", user=None, seconds=None):
    made = get_signature(path, operation, user, access.access_token(caller, id), seconds)
    query = {"path": path, "username": user, "signature": made["signature"], "signature_expiration": made["expiration"]}
    return {name: value for name, value in query.items() if value}


def send(query, method="GET", route="/files", **headers):
    return Client(headers=headers).generic(method, route, b"x", query_params=query)


def test_a_signature_serves_for_what_was_signed_and_nothing_else(agent, ids):
    query = signed(agent, ids[0], user="user", seconds=60)
    assert send(query).status_code == send(signed(agent, ids[0], operation="write"), "POST").status_code == PASSED
    refused = [
        send(query, "POST"),
        send(query, route="/health"),
        send(query, "POST", "/filesystem.Filesystem/Remove", **{"Content-Type": "application/json"}),
        send(query, **{"E2b-Sandbox-Id": ids[1]}),
        send(query | {"path": "other"}),
        send(query | {"username": "root"}),
        send(query | {"signature": "v1_é"}),
        send(query | {"signature_expiration": query["signature_expiration"] + 1}),
        send({name: value for name, value in query.items() if name != "signature_expiration"}),
        send(signed(agent, ids[0]), Authorization="Basic cm9vdDo="),
        send(signed(agent, ids[0], "a:write:b") | {"path": "a", "username": "b:read:"}, "POST"),
    ]
    assert [reply.status_code for reply in refused] == [401] * len(refused)


def test_it_ends_with_its_time_its_key_and_its_sandbox(agent, ids):
    assert send(signed(agent, ids[0], seconds=-2)).json() == {"code": 401, "message": "signature is already expired"}
    lifecycle.end(agent, "sandbox", ids[1])
    assert send(signed(agent, ids[1])).status_code == 401
    Token.objects.update(revoked_at=timezone.now())
    assert send(signed(agent, ids[0])).json()["message"] == "the token is revoked"


def test_any_key_of_the_owner_signs_and_no_other_account_does(agent, admin, system, ids):
    second = Caller(agent.account, tokens.create(system, agent.name)[0].id)
    assert [send(signed(caller, ids[0])).status_code for caller in (second, admin)] == [PASSED, 401]


def test_the_search_is_bounded_and_a_named_sandbox_needs_none(agent, ids, monkeypatch):
    monkeypatch.setattr(signatures, "MOST_TRIED", 1)
    assert [send(signed(agent, id)).status_code for id in ids] == [401, PASSED]
    assert send(signed(agent, ids[0]), **{"E2b-Sandbox-Id": ids[0]}).status_code == PASSED
