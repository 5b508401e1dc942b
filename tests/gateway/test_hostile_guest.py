"""P3 and P4 against a guest that bypasses its agent. Each test looks at what the upstream and the resolver saw."""

import socket
import ssl
import threading

import pytest

from appliance.gateway.resolver import own_networks, system_lookup
from appliance.policy import compile_profile, parse_narrowing
from tests.gateway.rig import API, PATIENCE, until

OTHER = "other.corp.example"
PUBLIC = "93.184.216.34"  # Only ever given to the stub dialler.


@pytest.fixture
def shared(rig):
    """One server at one address, with a certificate for the allowed name and for another service."""
    server = rig.upstream()
    server.context = rig.ca.context(API, OTHER)
    rig.change(hosts={API: "127.0.0.1", OTHER: "127.0.0.1"})
    return server


def test_a_name_that_is_not_allowed_is_never_resolved(rig):
    guest = rig.sandbox("GET *.docs.example/public", deny=["hr.docs.example"])

    for host, path in [("data.evil.example", "/public"), ("hr.docs.example", "/public"), ("a.docs.example", "/no")]:
        assert guest.open(host).ask(path).status == 403
    assert guest.open("a.docs.example", 8443).ask("/public").status == 403
    assert rig.lookups == []

    assert guest.open("a.docs.example").ask("/public").status == 502
    assert rig.lookups == ["a.docs.example"]


def test_a_forged_answer_in_the_guest_cannot_choose_the_address(rig):
    rig.dns[API] = [PUBLIC]
    guest = rig.sandbox(API)

    reply = guest.open("93.184.216.35", sni=API).ask(headers={"Host": API})

    assert reply.denied == "host_mismatch"
    assert rig.lookups == rig.dialled == []


def test_another_server_name_does_not_reach_a_service_at_the_same_address(rig, shared):
    reply = rig.sandbox(shared.url).open(API, shared.port, sni=OTHER).ask()

    assert reply.denied == "host_mismatch"
    assert shared.connections == 0


@pytest.mark.parametrize(
    "request_",
    [
        f"GET / HTTP/1.1\r\nHost: {OTHER}:PORT\r\n\r\n",
        f"GET / HTTP/1.1\r\nHost: {API}:1\r\n\r\n",
        f"GET https://{OTHER}:PORT/ HTTP/1.1\r\nHost: HOST\r\n\r\n",
        f"GET https://HOST/ HTTP/1.1\r\nHost: {OTHER}:PORT\r\n\r\n",
        "GET http://HOST/ HTTP/1.1\r\nHost: HOST\r\n\r\n",
    ],
)
def test_another_host_is_denied_on_a_later_request_too(rig, shared, request_):
    line = rig.sandbox(shared.url, f"{OTHER}:{shared.port}").to(shared)
    assert line.ask("/first").status == 200

    assert line.send(request_.replace("PORT", str(shared.port))).reply().denied == "host_mismatch"

    assert [call.path for call in shared.requests] == ["/first"]


def test_the_gateway_names_the_host_itself(rig, shared):
    sock, _ = rig.sandbox(shared.url).connect(API, shared.port)
    rig.guest_trust.check_hostname = False
    steering = "".join(f"{name}: {OTHER}\r\n" for name in ("X-Forwarded-Host", "X_Original_URL", "Forwarded"))

    with rig.guest_trust.wrap_socket(sock) as nameless:
        nameless.sendall(f"GET https://{API}:{shared.port}?a HTTP/1.1\r\nHost: {API}\r\n{steering}\r\n".encode())
        assert nameless.recv(12) == b"HTTP/1.1 200"

    [call] = shared.requests
    assert (call.server_name, call.target, call.headers.items()) == (API, "/?a", [("Host", f"{API}:{shared.port}")])


def test_an_answer_that_changes_after_the_check_is_not_dialled(make_rig):
    rig = make_rig(dns_seconds=0)
    api = rig.upstream()
    answers = iter([[PUBLIC], ["127.0.0.1"]])
    rig.change(hosts={})
    rig.dns[API], rig.routes[PUBLIC] = lambda: next(answers), api.port
    line = rig.sandbox(api.url).to(api)

    assert (line.ask().status, rig.lookups, rig.dialled) == (200, [API], [PUBLIC])
    assert (line.ask().denied, rig.dialled, len(api.requests)) == ("forbidden_address", [PUBLIC], 1)


def test_of_several_answers_only_those_that_pass_are_dialled(rig):
    api = rig.upstream()
    rig.change(hosts={})
    rig.dns[API] = [
        "169.254.169.254",
        "127.0.0.1",
        "10.0.0.5",
        "fe80::1%eth0",
        "93.184.216.1",
        "::ffff:10.0.0.6",
        PUBLIC,
    ]
    rig.routes[PUBLIC] = api.port

    assert rig.sandbox("*.corp.example").open(API).ask().status == 200

    assert rig.dialled == ["93.184.216.1", PUBLIC]


def test_a_private_mirror_is_reached_by_its_exact_name_but_not_through_a_wildcard(rig):
    mirror = rig.upstream()
    rig.change(hosts={})
    rig.dns[API] = rig.dns["a.unrelated.example"] = ["10.20.0.5"]
    rig.routes["10.20.0.5"] = mirror.port
    guest = rig.sandbox(API, "*.unrelated.example", "https://*")

    assert guest.open("a.unrelated.example").ask().denied == "forbidden_address"
    assert rig.dialled == []
    assert guest.open(API).ask().status == 200


@pytest.mark.parametrize(
    "spelling",
    [
        *["127.0.0.1", "127.0.0.1.", "127.1", "2130706433", "0x7f000001", "0x7f.0.0.1", "0177.0.0.1", "127.000.0.01"],
        *["0", "0.0.0.0", "[::]", "[::1]", "[0:0:0:0:0:0:0:1]", "[::ffff:127.0.0.1]", "[::ffff:7f00:1]", "[::7f00:1]"],
        *[
            "[64:ff9b::7f00:1]",
            "[2002:7f00:1::]",
            "[::1%lo]",
            "[127.0.0.1]",
            "127\u30020\u30020\u30021",
            "\uff11\uff12\uff17.0.0.1",
        ],
        *["169.254.169.254", "[::ffff:a9fe:a9fe]", "10.0.0.1", "[fd00::1]", "a@127.0.0.1", "127.0.0.1#.example"],
    ],
)
def test_no_spelling_of_a_guarded_address_passes_a_rule_for_any_host(rig, spelling):
    sock, head = rig.sandbox("http://*").connect(spelling, 80)
    if head.startswith(b"HTTP/1.1 200"):
        sock.sendall(f"GET / HTTP/1.1\r\nHost: {spelling}\r\n\r\n".encode())
        head = sock.recv(4096)

    assert head.startswith(b"HTTP/1.1 403")
    assert rig.requests()[0]["reason"] in ("malformed", "forbidden_address")
    assert rig.lookups == rig.dialled == []


def test_the_appliances_own_port_is_never_reached(rig):
    console = rig.upstream(tls=False)
    rig.change(own_ports={console.port})

    assert rig.sandbox(console.url).get(console).denied == "forbidden_address"
    assert b"forbidden_address" in rig.sandbox(f"tcp://{API}:{console.port}").connect(API, console.port)[1]
    assert console.connections == 0


def test_the_hosts_own_addresses_are_known_and_guarded(rig, monkeypatch):
    assert "127.0.0.1/32" in map(str, own_networks())
    own = frozenset(compile_profile(networks=[PUBLIC]).networks)
    monkeypatch.setattr("appliance.gateway.watchers.own_networks", lambda: own)
    rig.dns[API] = [PUBLIC]

    assert rig.sandbox(API).open(API).ask().denied == "forbidden_address"


def test_the_system_resolver_is_kept_from_its_search_domains(monkeypatch):
    asked = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda name, *_, **__: asked.append(name) or [])

    system_lookup("wiki.corp.example")

    assert asked == [b"wiki.corp.example."]


HIDDEN = "GET /hidden HTTP/1.1\r\nHost: HOST\r\n\r\n"
POST = "POST / HTTP/1.1\r\nHost: HOST\r\n"
MALFORMED = {
    "length and chunks": f"{POST}Content-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n{HIDDEN}",
    "chunks and length": f"{POST}Transfer-Encoding: chunked\r\nContent-Length: 4\r\n\r\n0\r\n\r\n{HIDDEN}",
    "two lengths": f"{POST}Content-Length: 0\r\nContent-Length: 40\r\n\r\n{HIDDEN}",
    "signed length": f"{POST}Content-Length: +0\r\n\r\n{HIDDEN}",
    "listed length": f"{POST}Content-Length: 0, 0\r\n\r\n{HIDDEN}",
    "huge length": f"{POST}Content-Length: {'9' * 19}\r\n\r\n",
    "disguised length": f"{POST}Content_Length: 40\r\n\r\n",
    "disguised coding": f"{POST}Transfer_Encoding: chunked\r\n\r\n",
    "two codings": f"{POST}Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
    "unknown coding": f"{POST}Transfer-Encoding: xchunked\r\n\r\n0\r\n\r\n",
    "space before colon": f"{POST}Transfer-Encoding : chunked\r\n\r\n0\r\n\r\n",
    "chunks on 1.0": "POST / HTTP/1.0\r\nHost: HOST\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    "bad chunk size": f"{POST}Transfer-Encoding: chunked\r\n\r\n0x0\r\n\r\n{HIDDEN}",
    "line feed in a chunk line": f"{POST}Transfer-Encoding: chunked\r\n\r\n1;\nx\r\n0\r\n\r\n",
    "overlong chunk": f"{POST}Transfer-Encoding: chunked\r\n\r\n1\r\nxx\r\n0\r\n\r\n",
    "folded header": f"{POST}X-A: 1\r\n Host: {OTHER}\r\n\r\n",
    "bare line feed": f"{POST}X-A: 1\nX-B: 2\r\n\r\n",
    "only line feeds": "GET / HTTP/1.1\nHost: HOST\n\n",
    "bare carriage return": f"{POST}X-A: 1\rX-B: 2\r\n\r\n",
    "NUL": f"{POST}X-A: 1\x00\r\n\r\n",
    "two hosts": f"{POST}Host: {OTHER}\r\n\r\n",
    "no host": "GET / HTTP/1.1\r\n\r\n",
    "user in the URL": f"GET https://HOST@{OTHER}/ HTTP/1.1\r\nHost: HOST\r\n\r\n",
    "fragment": "GET /open#/../shut HTTP/1.1\r\nHost: HOST\r\n\r\n",
    "inner CONNECT": f"CONNECT {OTHER}:443 HTTP/1.1\r\nHost: HOST\r\n\r\n",
    "HTTP/2": "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
    "HTTP/0.9": "GET /\r\n\r\n",
    "SSH": "SSH-2.0-OpenSSH_9.2\r\n",
    "binary": "\x00\x00\x00\x08\x04\xd2\x16\x2f",
}


@pytest.mark.parametrize("tls", [True, False], ids=["https", "http"])
def test_ambiguous_or_foreign_bytes_are_refused_and_recorded(rig, tls):
    api = rig.upstream(tls=tls)
    guest = rig.sandbox(api.url)

    outcomes = {name: guest.to(api).send(raw).reply() for name, raw in MALFORMED.items()}

    assert {name: reply.denied for name, reply in outcomes.items()} == dict.fromkeys(MALFORMED, "malformed")
    assert {reply.getheader("Connection") for reply in outcomes.values()} == {"close"}
    assert [event["reason"] for event in rig.requests()] == ["malformed"] * len(MALFORMED)
    assert api.connections == 0


def test_a_body_that_turns_malformed_later_is_never_completed_upstream(rig):
    whole = []
    api = rig.upstream(lambda call: whole.append(call.body), lazy=True)
    line = rig.sandbox(api.url).to(api).send(f"{POST}Transfer-Encoding: chunked\r\n\r\n1\r\nx\r\n")
    until(lambda: api.requests)

    assert line.send(f"-1\r\n{HIDDEN}").reply().denied == "malformed"

    until(lambda: api.open_connections == 0)
    assert (whole, len(api.requests)) == ([], 1)


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_a_body_that_the_upstream_leaves_unread_does_not_become_a_request(rig, method):
    api = rig.upstream(lazy=True)
    line = rig.sandbox(f"{api.url}/open").to(api)

    assert line.ask("/open", method, body=HIDDEN.encode()).status == 200

    until(lambda: api.open_connections == 0 or len(api.requests) > 1)
    assert [call.path for call in api.requests] == ["/open"]


def test_an_unread_body_cannot_become_the_start_of_a_request_that_carries_the_secret(rig):
    api = rig.upstream(lazy=True)
    line = rig.sandbox(f"{api.url}/open", secrets=[rig.secret(api.url)]).to(api)

    line.ask("/open", "POST", body=b"GET /hidden HTTP/1.1\r\nX-Swallow: ")
    line.ask("/open")

    assert [call.path for call in api.requests if call.headers["Authorization"]] == ["/open", "/open"]


def test_connection_cannot_name_away_the_headers_that_frame_a_request(rig):
    api = rig.upstream()
    headers = {"Connection": "Content-Length, Host, X-Hop", "X-Hop": "1"}

    rig.sandbox(api.url).get(api, method="POST", headers=headers, body=HIDDEN.encode())

    [call] = api.requests
    assert (call.body, call.headers.keys()[:2]) == (HIDDEN.encode(), ["Host", "Content-Length"])
    assert "X-Hop" not in call.headers


def test_a_header_cannot_override_the_method_past_a_rule(rig):
    api = rig.upstream()
    line = rig.sandbox(f"GET,POST {api.url}").to(api)

    assert line.ask(method="POST", headers={"X-HTTP-Method-Override": "delete"}).denied == "not_allowed"
    assert line.ask(method="POST", headers={"X-HTTP-Method-Override": "GET"}).status == 200
    assert len(api.requests) == 1


def test_an_upgrade_that_the_upstream_did_not_accept_opens_no_tunnel(rig):
    api = rig.upstream()
    line = rig.sandbox(f"GET {api.url}/live").to(api)

    line.send(f"GET /live HTTP/1.1\r\nHost: HOST\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n{HIDDEN}")

    assert (line.reply().status, line.reply().denied) == (200, "not_allowed")
    assert [call.path for call in api.requests] == ["/live"]


def test_only_a_websocket_upgrade_is_passed_on_or_accepted(rig):
    api = rig.upstream(lambda call: call.start(101, {"Connection": "Upgrade", "Upgrade": "h2c"}))

    reply = rig.sandbox(api.url).get(api, headers={"Connection": "Upgrade", "Upgrade": "h2c"})

    assert (reply.status, api.requests[0].headers["Upgrade"]) == (502, None)


def test_an_unclear_path_does_not_reach_the_upstream(rig):
    api = rig.upstream()
    line = rig.sandbox(f"{api.url}/public").to(api)

    for path in ("/public/../admin", "/public/%2e%2E/admin", "/public/..;/admin", "/public%2Fa", "/public/a\\b"):
        assert line.ask(path).denied == "unclear_path"
    assert line.ask("/public/@scope%2fname;v=1//x").status == 200
    assert [call.target for call in api.requests] == ["/public/@scope%2fname;v=1//x"]


@pytest.mark.parametrize("first", [b"", b"\x00\x00\x00\x08\x04\xd2\x16\x2f", b"SSH-2.0-OpenSSH_9.2\r\n"])
def test_another_protocol_to_a_place_without_a_rule_is_recorded_as_a_denied_tunnel(make_rig, first):
    rig = make_rig(greeting_seconds=PATIENCE if first else 0.05)

    assert rig.sandbox().open("db.corp.example", 5432, tls=False).send(first).rest() == b""

    [event] = rig.requests()
    assert (event["scheme"], event["port"], event["reason"]) == ("tcp", 5432, "not_allowed")


@pytest.mark.parametrize("raw", [b"GET / HTTP/1.1\r\n\r\n", b"CONNECT a.example HTTP/1.1\r\n\r\n", b"\xff" * 9000])
def test_a_stream_that_does_not_open_with_connect_is_refused(rig, raw):
    sock = rig.sandbox("https://*").raw()

    sock.sendall(raw)

    assert sock.recv(12) == b"HTTP/1.1 403"
    assert rig.requests()[0]["reason"] == "malformed"


def test_a_client_that_rejects_the_certificate_leaves_an_event_that_says_so(rig):
    with pytest.raises(ssl.SSLCertVerificationError):
        rig.sandbox(API).open(API, context=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))

    assert "may not trust" in rig.requests()[0]["detail"]["why"]


def test_a_lookup_is_recorded_even_if_the_guest_hangs_up_during_it(rig):
    release = threading.Event()
    rig.callback(release.set)
    rig.dns["data.docs.example"] = lambda: release.wait(PATIENCE) and []
    sock = rig.sandbox("http://*.docs.example").raw()
    sock.sendall(b"CONNECT data.docs.example:80 HTTP/1.1\r\n\r\nGET / HTTP/1.1\r\nHost: data.docs.example\r\n\r\n")
    until(lambda: rig.lookups)

    sock.close()

    assert rig.requests()[0]["host"] == "data.docs.example"
    assert rig.results()[0]["detail"]["error"] == "guest_closed"


def test_narrowing_takes_away_and_never_adds(rig, shared):
    guest = rig.sandbox(shared.url, narrowing=parse_narrowing(allow=[OTHER]))

    assert guest.get(shared).denied == guest.open(OTHER, shared.port).ask().denied == "not_allowed"
    assert shared.connections == 0
