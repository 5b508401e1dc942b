"""HTTP and TLS that curl and Python accept when they talk to a server directly."""

import socket
import ssl
import subprocess
import time

import pytest

from appliance.gateway import upstreams
from appliance.gateway.limits import Limits
from tests.gateway.rig import API, until
from tests.upstreams import Server

OK = b"HTTP/1.1 200 OK\r\n"
BODY = b"Content-Length: 2\r\n\r\nok"
CHUNKS = b"\r\n2\r\nok\r\n0\r\n\r\n"
# Each reply, and the value of X-A that the guest gets.
UNTIDY = {
    "space before a colon": (OK + b"X-A : 1\r\n" + BODY, "1"),
    "space in the length's name": (OK + b"X-A: 1\r\nContent-Length : 2\r\n\r\nok", "1"),
    "control byte": (OK + b"X-A: a\x01b\x7fc\r\n" + BODY, "a b c"),
    "bare carriage return": (OK + b"X-A: a\rX-B: b\r\n" + BODY, "a X-B: b"),
    "folded header": (OK + b"X-A: a\r\n\t b\r\n" + BODY, "a b"),
    "line feeds": (b"HTTP/1.1 200 OK\nX-A: 1\nContent-Length: 2\n\nok", "1"),
    "mixed line ends": (b"HTTP/1.1 200\nX-A: 1\r\nContent-Length: 2\n\r\nok", "1"),
    "spaces in the status line": (b"HTTP/1.1  200  OK\r\n" + BODY, None),
    "line that is no header": (OK + b"PHP Warning in line 3\r\nX-A: 1\r\n" + BODY, "1"),
    "one length twice": (OK + b"Content-Length: 2\r\n" + BODY, None),
    "one length listed twice": (OK + b"Content-Length: 2, 2\r\n\r\nok", None),
    "name like the length's": (OK + b"Content_Length: 9\r\n" + BODY, None),
    "chunks and a length": (OK + b"Content-Length: 99\r\nTransfer-Encoding: chunked\r\n" + CHUNKS, None),
    "chunks twice": (OK + b"Transfer-Encoding: chunked\r\n" * 2 + CHUNKS, None),
    "chunks on 1.0": (b"HTTP/1.0 200 OK\r\nTransfer-Encoding: chunked\r\n" + CHUNKS, None),
    "chunks with line feeds": (OK + b"Transfer-Encoding: chunked\r\n\r\n2\nok\n0\n\n", None),
    "identity coding": (OK + b"Transfer-Encoding: identity\r\n" + BODY, None),
}


@pytest.mark.parametrize("name", UNTIDY)
def test_an_untidy_reply_is_passed_on_in_a_clean_form(rig, name):
    raw, value = UNTIDY[name]
    api = rig.upstream(lambda call: call.send(raw), tls=False)
    line = rig.sandbox(api.url).to(api)

    for reply in line.ask(), line.ask():
        assert (reply.status, reply.body, reply.getheader("X-A"), reply.headers.defects) == (200, b"ok", value, [])
    assert api.connections == (1 if name == "chunks with line feeds" else 2)


@pytest.mark.parametrize(
    ("headers", "named"),
    [
        (b"Content-Length: 2\r\nContent-Length: 3\r\n", "Content-Length"),
        (b"Content-Length: two\r\n", "Content-Length"),
        (b"Content-Length 2\r\n", "Content-Length"),
        (b"Transfer-Encoding: gzip, chunked\r\n", "Transfer-Encoding"),
    ],
)
def test_an_ambiguous_reply_is_refused_by_its_headers_name(rig, headers, named):
    api = rig.upstream(lambda call: call.send(OK + headers + b"\r\nok!"))

    reply = rig.sandbox(api.url).get(api)

    assert (reply.status, reply.error) == (502, "bad_reply")
    assert f"the header {named}" in reply.text


def test_an_untidy_reply_hides_nothing_from_the_guard(rig):
    replies = iter([OK + b"Set-Cookie : a=1\r\n" + BODY, OK + b"Content-Encoding :\r\n gzip\r\n" + BODY])
    api = rig.upstream(lambda call: call.send(next(replies)))
    line = rig.sandbox(api.url, secrets=[rig.secret(api.url)]).to(api)

    assert line.ask().headers.keys() == ["Content-Length"]
    assert line.ask().error == "uncheckable_reply"


def test_raw_bytes_in_a_target_are_forwarded_as_the_escapes_that_policy_saw(rig):
    api = rig.upstream()
    line = rig.sandbox(api.url, deny=[f"{API}/thé"]).to(api)

    assert (line.ask("/café?q=café").status, line.ask("/thé").denied) == (200, "denied_by_rule")
    assert [call.target for call in api.requests] == ["/caf%C3%A9?q=caf%C3%A9"]


@pytest.mark.parametrize("tls", [True, False])
def test_any_method_is_decided_by_the_rules(rig, tls):
    api = rig.upstream(tls=tls)
    line = rig.sandbox(f"LIST {api.url}/keys", f"{api.url}/any").to(api)

    asked = [("/keys", "LIST"), ("/keys", "SCAN"), ("/any", "VERSION-CONTROL")]

    assert [line.ask(path, method).denied for path, method in asked] == [None, "not_allowed", None]
    assert [call.method for call in api.requests] == ["LIST", "VERSION-CONTROL"]
    assert rig.sandbox().get(api, method="LIST").denied == "not_allowed"


@pytest.mark.parametrize("method", ["GIT-FETCH", "git-fetch", "delete"])
def test_a_method_cannot_pose_as_a_rules_word_or_dodge_a_rule_by_its_case(rig, method):
    api = rig.upstream()

    assert rig.sandbox(f"GIT-FETCH {api.url}").get(api, method=method).denied == "malformed"
    assert api.connections == 0


def test_http_1_0_needs_no_host(rig):
    api = rig.upstream()

    assert rig.sandbox(api.url).to(api).send("GET / HTTP/1.0\r\n\r\n").reply().body == b"ok"
    assert api.requests[0].headers["Host"] == f"{API}:{api.port}"


def test_a_post_after_a_pause_takes_a_new_connection_and_a_get_does_not(rig, monkeypatch):
    api = rig.upstream()
    line = rig.sandbox(api.url).to(api)
    line.ask()
    monkeypatch.setattr(upstreams, "monotonic", lambda: time.monotonic() + 1)

    assert (line.ask().status, api.connections) == (200, 1)
    assert (line.ask(method="POST", body=b"{}").status, api.connections) == (200, 2)

    monkeypatch.setattr(upstreams, "monotonic", lambda: 0)
    assert (line.ask(method="POST", body=b"{}").status, api.connections) == (200, 2)


def test_a_silent_upstream_connection_is_probed_within_a_minute(rig):
    api = rig.upstream()
    rig.sandbox(api.url).get(api)

    [sock] = rig.sockets

    assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) < 60


def test_by_default_a_model_may_be_silent_for_ten_minutes(rig, monkeypatch):
    monkeypatch.delenv("FUMEHOOD_GATEWAY_IDLE_SECONDS", raising=False)
    api = rig.upstream(lambda call: None)
    line = rig.sandbox(api.url).to(api).start()
    [call] = until(lambda: api.requests)
    [sandbox] = rig.gateway._sandboxes.values()
    [connection] = sandbox.connections

    rig.on_loop(connection.check_idle, connection.guest.touched + 599)
    call.reply()
    assert line.reply().status == 200

    line.start()
    until(lambda: len(api.requests) == 2)
    rig.on_loop(connection.check_idle, time.monotonic() + 601)
    assert line.reply().status == 504
    assert Limits.configured().idle_seconds == 600


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_a_server_that_demands_a_client_certificate_is_named_as_the_cause(rig, version):
    api = rig.upstream()
    api.context.verify_mode, api.context.maximum_version = ssl.CERT_REQUIRED, version

    reply = rig.sandbox(api.url).get(api)

    assert (reply.status, reply.error) == (502, "client_certificate_required")
    assert "auth mtls" in rig.results()[0]["detail"]["why"]


def test_a_server_that_shares_no_cipher_is_not_said_to_want_a_certificate(rig):
    handshake_failure = b"\x15\x03\x03\x00\x02\x02\x28"
    server = rig.enter_context(Server(lambda sock: (sock.recv(9999), sock.sendall(handshake_failure))))
    rig.change(hosts={API: "127.0.0.1"})

    assert rig.sandbox(f"{API}:{server.port}").open(API, server.port).ask().error == "tls_failed"


def test_a_client_that_refuses_the_certificate_without_an_alert_is_named_but_trips_nothing(rig):
    sock, _ = rig.sandbox(API, stop_after_denials=1).connect(API, 443)
    outgoing = ssl.MemoryBIO()
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=API)
    with pytest.raises(ssl.SSLWantReadError):
        client.do_handshake()
    sock.sendall(outgoing.read())
    sock.recv(65536)

    sock.close()

    assert "trust the appliance's CA" in rig.requests()[0]["detail"]["why"]
    assert rig.trips == []


def test_a_ca_from_plain_openssl_is_trusted_on_every_python(rig, tmp_path):
    def openssl(words):
        subprocess.run(["openssl", *words.split()], cwd=tmp_path, check=True, capture_output=True)

    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    openssl(f"req -x509 {key} -keyout ca.key -out ca.pem -subj /CN=Plain")
    openssl(f"req {key} -keyout key.pem -out csr -subj /CN={API} -addext subjectAltName=DNS:{API}")
    openssl("x509 -req -in csr -CA ca.pem -CAkey ca.key -copy_extensions copy -out cert.pem")
    api = rig.upstream()
    api.context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    guest = rig.sandbox(api.url)
    assert '"Plain"' in guest.get(api).text

    rig.change(trusted_cas=[(tmp_path / "ca.pem").read_text()])

    assert guest.get(api).status == 200
