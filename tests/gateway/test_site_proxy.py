"""The gateway behind a real Squid, which alone can resolve the upstreams' names."""

import base64

import pytest

from tests.gateway.rig import KEY, until
from tests.upstreams import Authority, Call, Server, Upstream
from tests.upstreams.programs import free_ports
from tests.upstreams.squid import PASSWORD, USER, Squid

OUTSIDE = "api.outside.example"
BASIC = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode().rstrip("=")


@pytest.fixture(scope="module")
def proxy_ca():
    return Authority("Proxy CA")


@pytest.fixture(scope="module")
def squid(proxy_ca):
    with Squid(proxy_ca) as running:
        yield running


@pytest.fixture
def behind(rig, squid, proxy_ca):
    """Puts the rig behind the proxy."""

    def configure(url=squid.url, password=PASSWORD, send_to=None, use="proxy", **section):
        login = rig.secret(*send_to or [url], name="login", auth=f"basic:{USER}", value=password, use=use)
        hosts, cas = {**rig.snapshot.hosts, squid.name: "127.0.0.1"}, [rig.ca.pem, proxy_ca.pem]
        rig.change(hosts=hosts, trusted_cas=cas, proxy={"url": url, "secret": "login", **section}, proxy_login=login)

    configure()
    yield configure
    assert PASSWORD not in repr(rig.events) and BASIC not in repr(rig.events)


def outside(rig, handler=Call.reply, tls=True, name=OUTSIDE):
    server = rig.enter_context(Upstream(rig.ca.context(name) if tls else None, handler))
    server.name, server.tls, server.url = name, tls, f"{'https' if tls else 'http'}://{name}:{server.port}"
    return server


@pytest.mark.parametrize("proxy_tls", [False, True])
@pytest.mark.parametrize("tls", [True, False])
def test_requests_pass_it_with_their_secret_and_no_name_is_resolved(rig, behind, squid, tls, proxy_tls):
    behind(squid.tls_url if proxy_tls else squid.url)
    api = outside(rig, lambda call: call.reply(call.body), tls)
    line, body = rig.sandbox(api.url, secrets=[rig.secret(api.url)]).to(api), b"x" * 3_000_000

    assert [line.ask("/a", "PUT", body=body).body, line.ask("/b").status] == [body, 200]

    assert [call.headers["Authorization"] for call in api.requests] == [f"Bearer {KEY}"] * 2
    assert not [call for call in api.requests if call.headers["Proxy-Authorization"]]
    assert (rig.lookups, len(rig.dialled)) == ([], 2)  # A body that could pass for a request closes its connection.
    assert [event["detail"] for event in rig.requests(2)] == [{"via": "proxy"}] * 2


@pytest.mark.parametrize("proxy_tls", [False, True])
def test_a_tunnel_passes_it_even_if_the_server_speaks_first(rig, behind, squid, proxy_tls):
    behind(squid.tls_url if proxy_tls else squid.url)
    server = rig.enter_context(Server(lambda sock: (sock.sendall(b"hello "), sock.sendall(sock.recv(9)))))
    line = rig.sandbox(f"tcp://db.outside.example:{server.port}").open("db.outside.example", server.port, tls=False)

    assert line.file.read(6) + line.send(b"again").rest() == b"hello again"
    assert rig.requests()[0]["detail"] == {"via": "proxy", "uninspected": True}


def test_a_plain_websocket_gets_a_tunnel(rig, behind):
    def upgrade(call):
        if call.headers["Upgrade"] != "websocket":
            return call.reply()
        call.start(101, {"Upgrade": "websocket", "Connection": "Upgrade"})
        call.send(call.file.read(4).upper())

    api = outside(rig, upgrade, tls=False)
    line = rig.sandbox(api.url).to(api)
    assert line.ask().status == 200  # This leaves an idle connection on which the proxy reads requests.

    assert line.start(headers={"Connection": "Upgrade", "Upgrade": "websocket"}).head().status == 101
    assert line.send(b"ping").file.read(4) == b"PING"


def test_the_upstreams_certificate_is_still_verified(rig, behind):
    api = outside(rig)
    api.context = Authority("Somebody Else").context(OUTSIDE)

    assert rig.sandbox(api.url).get(api).error == "untrusted_issuer"
    assert api.requests == []


def test_a_direct_host_never_touches_it(rig, behind, squid):
    api = rig.upstream()
    behind(f"http://{squid.name}:{free_ports(1)[0]}")

    assert rig.sandbox(api.url).get(api).status == 200
    assert (len(rig.dialled), rig.requests()[0]["detail"]) == (1, {"via": "direct"})


def test_with_the_proxy_down_nothing_else_is_dialled(rig, behind, squid):
    api = outside(rig)
    rig.dns[OUTSIDE], rig.routes["93.184.216.34"] = ["93.184.216.34"], api.port
    behind(f"http://{squid.name}:{free_ports(1)[0]}")

    for rule in (api.url, f"https://*.outside.example:{api.port}"):
        reply = rig.sandbox(rule).get(api)
        assert (reply.status, reply.error) == (502, "proxy_unreachable") and squid.name in reply.text
    assert (rig.dialled, api.connections) == (["127.0.0.1"] * 2, 0)


@pytest.mark.parametrize("tls", [True, False])
def test_its_refusals_are_a_502_with_its_status_and_without_its_challenge(rig, behind, tls):
    api, unlisted = outside(rig, tls=tls), outside(rig, tls=tls, name="unlisted.example")
    guest = rig.sandbox(api.url, unlisted.url)
    refused = guest.get(unlisted)
    assert (refused.status, refused.error) == (502, "proxy_refused") and "status 403" in refused.text

    behind(password="not-the-password")
    refused = guest.get(api)
    assert (refused.status, refused.error) == (502, "proxy_login_refused") and "status 407" in refused.text
    assert not refused.getheader("Proxy-Authenticate") and api.requests == unlisted.requests == []


def test_a_proxy_that_echoes_a_request_does_not_show_its_login(rig, behind):
    proxy = rig.upstream(
        lambda call: call.reply(str(call.headers), headers={"Set-Cookie": "own=1"}), "echo.example", False
    )
    behind(proxy.url)

    reply = rig.sandbox(f"http://{OUTSIDE}").open(OUTSIDE, 80, tls=False).ask("/a?b", "TRACE")

    assert "Proxy-Authorization: Basic ****" in reply.text and BASIC not in reply.text
    assert (proxy.requests[0].target, reply.getheader("Set-Cookie")) == (f"http://{OUTSIDE}/a?b", "own=1")


def test_an_https_proxys_own_certificate_is_verified(rig, behind, squid):
    behind(squid.tls_url)
    rig.change(trusted_cas=[rig.ca.pem])
    api = outside(rig)

    reply = rig.sandbox(api.url).get(api)

    assert reply.error == "proxy_unreachable" and '"Proxy CA"' in reply.text


@pytest.mark.parametrize("wrong", [{"send_to": ["http://other.corp.example:3128"]}, {"use": ""}])
def test_a_login_that_was_sealed_for_anything_else_is_not_sent(rig, behind, wrong):
    behind(**wrong)
    api = outside(rig)

    assert (rig.sandbox(api.url).get(api).error, rig.dialled) == ("proxy_unreachable", [])


def test_the_login_cannot_be_given_to_a_sandbox(rig, behind):
    api = rig.upstream()
    login = rig.secret(api.url, auth=f"basic:{USER}", value=PASSWORD, use="proxy")

    assert (rig.sandbox(api.url, secrets=[login]).get(api).error, api.requests) == ("secret_unreadable", [])


def test_a_proxy_at_a_link_local_address_is_not_dialled(rig, behind):
    behind("http://169.254.169.254:80")
    api = outside(rig)

    assert (rig.sandbox(api.url).get(api).error, rig.dialled) == ("proxy_unreachable", [])


def test_a_name_that_a_rule_on_addresses_needs_is_denied_if_it_cannot_be_resolved(rig, behind):
    api = outside(rig)

    assert (rig.sandbox(api.url, deny=["10.9.9.9"]).get(api).denied, rig.dialled) == ("forbidden_address", [])


def test_setting_a_proxy_closes_what_was_dialled_directly(rig, behind):
    api = outside(rig, lambda call: (call.start(), call.chunk(b"open"), call.sock.recv(1)))
    rig.dns[OUTSIDE], rig.routes["93.184.216.34"] = ["93.184.216.34"], api.port
    behind(direct=["*.outside.example"])
    assert rig.sandbox(api.url).to(api).start().head().status == 200

    behind()

    assert until(rig.results)[0]["detail"]["error"] == "revoked"


def test_another_proxy_closes_what_went_through_the_first(rig, behind, squid):
    api = outside(rig, lambda call: (call.start(), call.chunk(b"open"), call.sock.recv(1)))
    assert rig.sandbox(api.url).to(api).start().head().status == 200

    behind(squid.tls_url)

    assert until(rig.results)[0]["detail"]["error"] == "revoked"


@pytest.mark.parametrize("status", [200, 404])
def test_a_list_of_words_does_not_show_which_is_the_password(rig, behind, status):
    api = outside(rig, lambda call: call.reply(f"one {PASSWORD} two", status), tls=False)

    assert rig.sandbox(api.url).get(api).text == f"one {PASSWORD} two"
