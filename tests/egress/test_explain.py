"""`explain` gives the gateway's decision without touching the network, and the lockdown overrides all."""

import socket

import pytest

from appliance.audit.models import Event
from appliance.egress import lockdown, secrets
from appliance.egress.explain import explain
from appliance.errors import Forbidden
from appliance.site.apply import apply
from appliance.store import generation

SITE = b"""
hosts: {self.corp.example: 127.0.0.1}
profiles:
  coding:
    allow:
      - GET,POST https://llm.corp.example/v1/
      - GIT-FETCH git.corp.example/team/
      - "*.docs.corp.example"
      - tcp://db.corp.example:5432
      - self.corp.example:8443
      - http://self.corp.example:8700
    deny: [hr.docs.corp.example]
"""


@pytest.fixture(autouse=True)
def site(admin, coder, monkeypatch):
    apply(admin, SITE)
    for name in ("getaddrinfo", "gethostbyname"):
        monkeypatch.setattr(socket, name, lambda *asked, **_: pytest.fail(f"resolved {asked}"))


@pytest.mark.parametrize(
    ("method", "url", "reason", "rule", "secret"),
    [
        ("post", "https://LLM.corp.example/v1/chat?x=1", "", "GET,POST https://llm.corp.example/v1", "llm-key"),
        ("DELETE", "https://llm.corp.example/v1/files", "not_allowed", "", ""),
        ("GET", "https://llm.corp.example/v1/../admin", "unclear_path", "", ""),
        ("GIT-FETCH", "git.corp.example/team/app.git", "", "GIT-FETCH https://git.corp.example/team", ""),
        ("GIT-PUSH", "git.corp.example/team/app.git", "not_allowed", "", ""),
        ("GET", "https://hr.docs.corp.example/", "denied_by_rule", "hr.docs.corp.example", ""),
        ("GET", "tcp://db.corp.example:5432", "", "tcp://db.corp.example:5432", ""),
        ("GET", "https://self.corp.example:8443/", "", "https://self.corp.example:8443", ""),
        ("GET", "http://self.corp.example:8700/", "forbidden_address", "http://self.corp.example:8700", ""),
    ],
)
def test_the_verdict_the_reason_the_rule_and_the_secret(api, agent, method, url, reason, rule, secret):
    answer = api(agent).get("profiles/coding/explain/", method=method, url=url).json()
    assert answer["verdict"] == ("denied" if reason else "allowed")
    assert (answer["reason"], answer["rule"], answer["secret"]) == (reason, rule, secret)


def test_an_agent_learns_nothing_outside_its_role(api, admin, agent):
    secrets.save(admin, "hidden", {"send_to": ["https://llm.corp.example/v1/admin"]})
    url = "https://llm.corp.example/v1/admin"
    assert explain(admin, "coding", url)["secret"] == "hidden"
    assert explain(admin, "coding", url, secrets=[])["secret"] == ""
    assert explain(agent, "coding", url)["secret"] == "llm-key"
    for more in ({"profile": "public"}, {"profile": "absent"}, {"secrets": ["hidden"]}, {"draft": {}}):
        with pytest.raises(Forbidden):
            explain(agent, **{"profile": "coding", "url": url, **more})

    reach = api(agent).get("me/").json()["reach"]
    assert [profile["name"] for profile in reach["profiles"]] == ["none", "coding"]
    assert [secret["name"] for secret in reach["secrets"]] == ["llm-key"]


def test_a_lockdown_denies_everything_until_it_is_lifted(operator):
    before = generation.current()
    assert lockdown.switch(operator, True, "drill")["by"] == "operator"
    assert generation.current() > before
    assert explain(operator, "public", "https://a.example")["reason"] == "lockdown"
    lockdown.switch(operator, True, "again")
    lockdown.switch(operator, False, "over")
    assert explain(operator, "public", "https://a.example")["verdict"] == "allowed"
    assert [
        (e.kind, e.actor, e.detail["why"]) for e in Event.objects.filter(subject="site:lockdown").order_by("id")
    ] == [
        ("lockdown.set", "operator", "drill"),
        ("lockdown.set", "operator", "again"),
        ("lockdown.lifted", "operator", "over"),
    ]
