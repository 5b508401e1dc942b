"""`auth: mtls` against nginx, and `session: true`."""

import ssl

import pytest
from cryptography.hazmat.primitives import serialization

from appliance.errors import Invalid
from tests.gateway.rig import KEY
from tests.upstreams import Authority
from tests.upstreams.nginx import MUTUAL_TLS, Nginx
from tests.upstreams.sessions import Sessions


def test_the_certificate_is_presented_beside_a_header_and_only_within_send_to(rig):
    ledger = rig.enter_context(Nginx(rig.ca, "ledger.corp.example", MUTUAL_TLS))
    rig.change(hosts={ledger.name: "127.0.0.1"})
    certificate = rig.secret(f"{ledger.url}/books/", name="cert", auth="mtls", value=rig.ca.issue("agents"))
    line = rig.sandbox(ledger.url, secrets=[certificate, rig.secret(f"{ledger.url}/books/2026/")]).to(ledger)

    assert [line.ask(path).text for path in ("/books/", "/books/2026/")] == ["CN=agents", "CN=agents with a header"]
    assert "No required SSL certificate" in line.ask("/payroll/").text
    assert [event.get("secrets") for event in rig.requests(3)] == [["cert"], ["key", "cert"], None]


def test_a_server_that_refuses_the_certificate_is_named_as_the_cause(rig):
    api = rig.upstream()
    api.context.verify_mode = ssl.CERT_REQUIRED
    secret = rig.secret(api.url, auth="mtls", value=Authority("Somebody Else").issue("agents"))

    assert rig.sandbox(api.url, secrets=[secret]).get(api).error == "client_certificate_refused"


def test_withdrawing_the_certificate_closes_its_connections(rig):
    api = rig.upstream(lambda call: (call.start(), call.chunk(b"open"), call.sock.recv(1)))
    guest = rig.sandbox(api.url, secrets=[rig.secret(api.url, auth="mtls", value=rig.ca.issue("agents"))])
    assert guest.to(api).start().head().status == 200

    guest.regrant(secrets=[])

    assert rig.results()[0]["detail"]["error"] == "revoked"


def test_a_key_that_cannot_work_is_refused_when_it_is_set(rig):
    def halves(pem):
        return pem.split(b"-----BEGIN CERTIFICATE")[0], pem[pem.index(b"-----BEGIN CERTIFICATE") :]

    key, certificate = halves(rig.ca.issue("agents"))
    locked = serialization.load_pem_private_key(key, None).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"pw")
    )
    for value, said in [
        (locked + certificate, "protected by a password"),
        (rig.ca.issue("agents", days=-1), "expired on"),
        (halves(rig.ca.issue("other"))[0] + certificate, "does not match"),
        (certificate, "no private key"),
    ]:
        with pytest.raises(Invalid, match=said):
            rig.secret("a.example", auth="mtls", value=value)
    rig.secret("a.example", auth="mtls", value=(rig.ca.pem.encode() + certificate + key).replace(b"\n", b"\r\n"))


@pytest.fixture
def builds(rig):
    sessions = Sessions(f"Bearer {KEY}")
    server = rig.upstream(sessions.answer)
    server.issued, server.secret = sessions.issued, rig.secret(server.url, session=True)
    yield server
    assert not [value for value in sessions.issued if value in repr(rig.events)]


def test_a_login_works_and_the_guest_never_sees_its_cookie(rig, builds):
    line = rig.sandbox(builds.url, secrets=[builds.secret]).to(builds)

    login = line.ask("/login")

    assert (login.status, login.getheader("Set-Cookie"), login.text) == (302, None, "*" * 32)
    assert [line.ask(path, headers={"Cookie": "own=1"}).text for path in ("/home", "/echo")] == ["session 1", "*" * 32]


def test_two_sandboxes_never_share_a_cookie(rig, builds):
    one, other = (rig.sandbox(builds.url, secrets=[builds.secret]) for _ in range(2))
    one.get(builds, "/login")
    assert other.get(builds, "/home").status == 403

    other.get(builds, "/login")

    assert [guest.get(builds, "/home").text for guest in (one, other)] == ["session 1", "session 2"]


def test_a_session_outlasts_other_changes_but_not_a_new_value(rig, builds):
    guest = rig.sandbox(builds.url, secrets=[builds.secret])
    guest.get(builds, "/login")

    guest.regrant(secrets=[builds.secret, rig.secret("other.example", name="other")])
    assert guest.get(builds, "/home").status == 200
    guest.regrant(secrets=[rig.secret(builds.url, value="sk-rotated-5e1c", session=True)])
    assert guest.get(builds, "/home").status == 403


def test_a_cookies_domain_takes_it_to_no_other_host(rig):
    api = rig.upstream(lambda call: call.reply(headers={"Set-Cookie": "s=0123456789abcdef; Domain=corp.example"}))
    other = rig.upstream(name="other.corp.example")
    guest = rig.sandbox(api.url, other.url, secrets=[rig.secret(api.url, other.url, session=True)])

    for server in (api, api, other):
        guest.get(server)

    assert [call.headers["Cookie"] for call in (api.requests[1], other.requests[0])] == ["s=0123456789abcdef", None]
