"""Each kind of credential has its own form, and so has the proxy."""

import pytest

from appliance.egress import secrets
from appliance.site import sections
from tests.console.support import Console, words
from tests.upstreams import Authority

COMMON = {"name", "description", "value", "send_to", "env", "session", "version", "pk"}
TYPED = {
    "oauth2": (
        "oauth2",
        {"token_url": "https://id.example/token", "client_id": "agents", "scope": "a b", "audience": ""},
    ),
    "registry": ("registry:robot", {"auth_name": "robot", "token_url": ""}),
    "aws": ("aws:AKID", {"auth_name": "AKID", "region": "site-1", "service": "s3"}),
    "mtls": ("mtls", {}),
}


@pytest.fixture
def console(admin, gateway_keys):
    return Console(admin)


@pytest.mark.parametrize("kind", TYPED)
def test_a_kinds_form_has_only_its_fields_and_saving_it_again_changes_nothing(console, admin, kind):
    (auth, own), address = TYPED[kind], f"secrets/_new/?kind={kind}"
    value = Authority().issue("agents").decode() if kind == "mtls" else "long-random-7c1e9a40"
    assert set(console.get("secrets/_new/", kind=kind).context["form"].fields) == COMMON | own.keys()

    assert (
        console.post(address, version=0, name="new", send_to="a.example", value=value, session="on", **own).status_code
        == 302
    )

    saved = secrets.get(admin, "new")
    assert (saved.auth, saved.session, saved.has_value) == (auth, True, True)
    console.post("secrets/new/edit/", **console.fields("secrets/new/edit/"))
    assert secrets.get(admin, "new").version == saved.version
    assert "Makes one real GET" in words(console.get("secrets/new/"))


def test_a_refused_key_is_not_sent_back(console):
    pem = Authority().issue("agents", days=-1).decode()

    page = console.post("secrets/_new/?kind=mtls", version=0, name="new", send_to="a.example", value=pem)

    assert "expired on" in words(page) and pem.splitlines()[1] not in page.content.decode()


def test_the_proxy_is_saved_as_people_type_it_and_a_password_is_not_sent_back(console):
    address = "settings/proxy/"
    typed = {"url": " HTTP://Proxy.corp.example:3128/ ", "direct": "*.Corp.example\r\n\r\n10.0.0.0/8\r\n"}
    console.post(address, **console.fields(address) | typed)
    assert sections.read("proxy") == {
        "url": "http://proxy.corp.example:3128",
        "direct": ["*.corp.example", "10.0.0.0/8"],
    }

    page = console.post(address, **console.fields(address) | {"url": "http://me:hunter2@proxy.corp.example"})

    assert "Cannot carry a login" in words(page) and b"hunter2" not in page.content
    assert "gateway does not answer" in words(console.post("settings/proxy/test/", url=""))
