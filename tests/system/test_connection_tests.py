"""An admin's test of a secret or of the proxy makes one real, recorded request, and says what failed."""

import ssl

import pytest

from appliance.egress import connection_tests
from appliance.errors import Conflict, Forbidden, Invalid
from appliance.gateway.site_proxy import SiteProxy
from appliance.policy.proxy import parse_proxy
from tests.system.appliance import Appliance
from tests.upstreams import Authority, Call, Upstream, oauth, squid

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site():
    ca, issuer = Authority(), oauth.Issuer()
    with (
        Appliance(real_vms=False) as appliance,
        squid.Squid(ca) as proxy,
        Upstream(ca.context("api.outside.example"), issuer.token) as tokens,
        Upstream(ca.context("records.corp.example"), issuer.api) as records,
    ):
        appliance.proxy, appliance.records = proxy, records
        appliance.inside, appliance.outside = (
            f"https://records.corp.example:{records.port}",
            f"https://api.outside.example:{tokens.port}",
        )
        client = {"token_url": f"{appliance.outside}/token", "client_id": oauth.CLIENT_ID, "scope": oauth.SCOPE}
        secrets = {
            "login": proxy.secret,
            "records": {"auth": "oauth2", **client, "send_to": [f"{appliance.inside}/v1/"]},
            "static": {"send_to": [appliance.inside]},
        }
        hosts = dict.fromkeys([proxy.name, "records.corp.example"], "127.0.0.1")
        appliance.apply(
            {
                "hosts": hosts,
                "trusted_cas": {"corp": ca.pem},
                "secrets": secrets,
                "proxy": {"url": proxy.url, "secret": "login"},
            }
        )
        appliance.set_secret("login", squid.PASSWORD)
        yield appliance


def test_a_secret_is_tried_with_one_recorded_request(site):
    with pytest.raises(Conflict, match="has no value"):
        site.admin.post("secrets/records/test/")
    site.set_secret("records", "not-the-secret")
    failed = site.cli("secret", "test", "records")
    assert failed.returncode == 1 and b"the client's id or secret is wrong" in failed.stdout

    site.set_secret("records", oauth.CLIENT_SECRET)
    outcome = site.admin.post("secrets/records/test/")

    assert (outcome["ok"], outcome["status"], [call.path for call in site.records.requests]) == (True, 200, ["/v1"])
    event = site.admin.get(f"events/{outcome['event']}/")
    assert (event["actor"], event["secrets"], event["detail"]["purpose"]) == ("admin", ["records"], "test")
    assert list(site.admin.pages("denials/")) == []


def test_a_value_that_the_host_refuses_is_said_to_be_the_cause(site):
    site.set_secret("static", "sk-wrong-91c7e02d")

    assert "does not accept the credential (status 401)" in site.admin.post("secrets/static/test/")["summary"]


def test_a_test_keeps_to_send_to_and_to_the_role(site):
    site.set_secret("records", oauth.CLIENT_SECRET)
    for url in (f"{site.inside}/payroll", f"{site.inside}/v1/../payroll", site.outside):
        with pytest.raises(Invalid, match="would not get the secret"):
            site.admin.post("secrets/records/test/", {"url": url})
    keeper = site.agent("keeper", permissions=["secrets.manage"], secrets=["static"])
    for name, said in (("records", "outside your role"), ("login", "site.manage")):
        with pytest.raises(Forbidden, match=said):
            keeper.post(f"secrets/{name}/test/")


def test_explain_shows_the_way_and_the_credential(site):
    site.apply({"profiles": {"both": {"allow": [site.inside, site.outside]}}})

    inside, outside = (site.cli("explain", "both", f"{url}/v1/").stdout for url in (site.inside, site.outside))

    assert b"direct" in inside and b'an OAuth2 token for the client "agents"' in inside
    assert b"through the site's proxy" in outside and b"cannot check its address" in outside


def test_a_secret_is_tried_with_the_client_certificate_that_its_host_wants(site):
    ca = Authority()
    context = ca.context("records.corp.example")
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=ca.pem)
    with Upstream(context, Call.reply) as ledger:
        send_to = {"send_to": [f"https://records.corp.example:{ledger.port}"]}
        site.apply(
            {"trusted_cas": {"ledger": ca.pem}, "secrets": {"key": send_to, "card": {"auth": "mtls", **send_to}}}
        )
        site.set_secret("key", "sk-ledger-91c7e02d")
        site.set_secret("card", ca.issue("agents").decode())

        assert site.admin.post("secrets/key/test/")["ok"]
        keeper = site.agent("key-keeper", permissions=["secrets.manage"], secrets=["key"])
        assert not keeper.post("secrets/key/test/")["ok"]


@pytest.mark.parametrize(("status", "ok", "said"), [(405, False, "not as a proxy"), (403, True, "before it looks")])
def test_a_refusal_of_the_tests_name_is_not_taken_for_a_good_login(status, ok, said):
    why = SiteProxy(parse_proxy({"url": "http://p.example:1"}), {}, None, None).refusal(status).why

    outcome = connection_tests._judge_refusal("p", {"why": why, "error": "proxy_refused", "status": 502, "event": 1})

    assert outcome.ok == ok and said in outcome.summary


def test_doctor_checks_the_proxy_and_its_login(site):
    assert b"Proxy: the proxy http://proxy.corp.example" in site.cli("doctor").stdout
    assert "through the proxy" in site.admin.post("site/proxy/test/", {"url": site.outside})["summary"]

    site.set_secret("login", "not-the-password")
    refused = site.cli("doctor")
    assert refused.returncode == 1 and b"refused the appliance's login" in refused.stdout

    site.proxy.stop()
    assert site.admin.post("secrets/login/test/")["error"] == "proxy_unreachable"
