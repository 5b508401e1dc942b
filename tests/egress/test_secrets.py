"""Secrets: sealed, write-only, and void once they could go somewhere else."""

import base64

import pytest
from django.db import connection

from appliance.egress import grants, secrets
from appliance.egress.models import Secret
from appliance.errors import Conflict, Invalid, NotFound
from appliance.gateway.sealing import unseal
from appliance.site import sections
from appliance.store import generation
from tests.accounts import LLM_KEY, SECRET_VALUE


def opened(keys):
    secret = Secret.objects.get(name="llm-key")
    return unseal(keys.sealing, secret.name, secret.auth, secret.send_to, bytes(secret.sealed)).decode()


def test_only_the_gateway_can_read_a_value(api, admin, coder, gateway_keys):
    value = "sk-rotated-8c41d2"
    before = generation.current()
    replies = [
        api(admin).put("secrets/llm-key/value/", {"value": value}),
        api(admin).put("secrets/second/", {**LLM_KEY, "value": value}),
        *(api(admin).get(route) for route in ("secrets/", "secrets/llm-key/", "site/export/", "me/", "events/")),
    ]
    assert all(reply.status_code < 300 for reply in replies)
    assert opened(gateway_keys) == value
    assert generation.current() > before

    with connection.cursor() as cursor:
        tables = [
            cursor.execute(f'SELECT * FROM "{name}"').fetchall() for name in connection.introspection.table_names()
        ]
    everything = str([tables, [reply.content for reply in replies]])
    assert "llm-key" in everything
    for text in (value, SECRET_VALUE):
        assert not any(form in everything for form in (text, base64.b64encode(text.encode()).decode()))


@pytest.mark.parametrize("change", [{"send_to": ["elsewhere.example"]}, {"auth": "header:X-Debug"}])
def test_a_value_does_not_follow_a_secret_to_new_terms(admin, coder, change):
    assert "void" in secrets.save(admin, "llm-key", {**LLM_KEY, **change}).note
    with pytest.raises(Invalid, match='secret "llm-key" has no value'):
        grants.check("coding", ["llm-key"])


def test_another_spelling_or_variable_keeps_the_value(admin, coder, gateway_keys):
    secrets.save(admin, "llm-key", {"send_to": ["LLM.corp.example:443/v1"], "auth": "Bearer", "env": "KEY"})
    assert opened(gateway_keys) == SECRET_VALUE


@pytest.mark.parametrize(
    "value", ["", " ", "hunter2\n", "hunter2\r\nX: y", "hunter2é", "hunter2" * 9999, ["hunter2"]], ids=range(7)
)
def test_a_value_that_cannot_be_sent_is_refused_unquoted_and_loses_nothing(api, admin, coder, gateway_keys, value):
    for reply in (
        api(admin).put("secrets/llm-key/value/", {"value": value}),
        api(admin).put("secrets/llm-key/", {"send_to": ["new.example"], "value": value}),
    ):
        assert (reply.status_code, reply.json()["errors"][0]["field"]) == (400, "value")
        assert b"hunter2" not in reply.content
    assert opened(gateway_keys) == SECRET_VALUE


def test_a_mistyped_name_gets_the_nearest(admin, coder):
    with pytest.raises(NotFound, match='did you mean "llm-key"'):
        secrets.set_value(admin, "llm_key", "x")
    with pytest.raises(Invalid, match='did you mean "llm-key"'):
        grants.check("coding", ["llm_key"])
    with pytest.raises(Invalid, match='did you mean "coding"'):
        grants.check("codng", [])


def test_a_placeholders_variable_is_not_reused(admin, coder):
    with pytest.raises(Invalid, match=r"env\.OPENAI_API_KEY"):
        grants.check("coding", ["llm-key"], {"OPENAI_API_KEY": "mine"})
    secrets.save(admin, "second", LLM_KEY, value="x")
    with pytest.raises(Invalid, match="both set OPENAI_API_KEY"):
        grants.check("coding", ["llm-key", "second"])


def test_a_secret_in_use_is_not_deleted(admin, coder):
    sections.save(admin, "mirrors", {"pip": {"url": "https://m.example/simple/", "secret": "llm-key"}})
    with pytest.raises(Conflict, match='in use by role "coder", the pip mirror'):
        secrets.delete(admin, "llm-key")
