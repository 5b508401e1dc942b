"""A secret that the appliance itself uses never reaches a sandbox, and no value passes between the two uses."""

import pytest

from appliance.access import roles
from appliance.egress import grants, own_secrets, secrets
from appliance.egress.models import Secret
from appliance.errors import Conflict, Invalid
from appliance.gateway.sealing import unseal
from appliance.site import sections

URL = "http://proxy.corp.example:3128"
LOGIN = {"auth": "basic:svc", "send_to": [URL]}
PASSWORD = "pr0xy-7c1e9a40"


@pytest.fixture(autouse=True)
def login(admin, gateway_keys):
    secrets.save(admin, "login", LOGIN, value=PASSWORD)


def name_it(admin, secret="login", url=URL):
    return sections.save(admin, "proxy", {"url": url, "secret": secret})


def opened(keys, secret, **options):
    return unseal(keys.sealing, secret.name, secret.auth, secret.send_to, bytes(secret.sealed), options).decode()


def test_each_change_of_use_voids_the_value(admin):
    assert "fumehood secret set login" in name_it(admin).note
    assert not own_secrets.of_section("proxy").has_value
    secrets.set_value(admin, "login", PASSWORD)
    assert name_it(admin).note == ""
    assert own_secrets.of_section("proxy").has_value

    assert "void" in sections.save(admin, "proxy", {}).note
    assert own_secrets.of_section("proxy") is None
    assert not Secret.objects.get(name="login").has_value


def test_the_use_is_sealed_with_the_value(admin, gateway_keys):
    for_sandboxes = Secret.objects.get(name="login")
    name_it(admin)
    for_proxy = secrets.set_value(admin, "login", PASSWORD)
    assert opened(gateway_keys, for_sandboxes) == opened(gateway_keys, for_proxy, **for_proxy.options) == PASSWORD
    with pytest.raises(Invalid, match="sealed for other settings"):
        opened(gateway_keys, for_sandboxes, use="proxy")
    with pytest.raises(Invalid, match="sealed for other settings"):
        opened(gateway_keys, for_proxy)


def test_it_cannot_be_granted_or_deleted(admin):
    name_it(admin)
    secrets.set_value(admin, "login", PASSWORD)
    for attempt in (
        lambda: grants.check("public", ["login"]),
        lambda: roles.save(admin, "coder", {"secrets": ["login"]}),
        lambda: sections.save(admin, "mirrors", {"pip": {"url": "https://m.example/simple/", "secret": "login"}}),
    ):
        with pytest.raises(Invalid, match="used by the appliance itself"):
            attempt()
    assert grants.secrets(grants.profile("public"), ["login"]) == []
    with pytest.raises(Conflict, match="in use by the site's proxy"):
        secrets.delete(admin, "login")
    with pytest.raises(Invalid, match="needs auth basic:USERNAME"):
        secrets.save(admin, "login", {**LOGIN, "auth": "bearer"})


def test_a_secret_that_does_not_fit_is_refused_and_keeps_its_value(admin):
    secrets.save(admin, "token", {"send_to": [URL]})
    for arguments, cause in (
        (["logn"], 'did you mean "login"'),
        (["token"], "needs auth basic:USERNAME"),
        (["login", "http://other.corp.example:3128"], "add that to its send_to"),
    ):
        with pytest.raises(Invalid, match=cause):
            name_it(admin, *arguments)
    roles.save(admin, "coder", {"secrets": ["login"]})
    with pytest.raises(Invalid, match='in use by role "coder"'):
        name_it(admin)
    assert Secret.objects.get(name="login").has_value
