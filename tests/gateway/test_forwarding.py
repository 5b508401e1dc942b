"""Ordinary traffic passes unharmed, and is recorded."""

import contextlib
import hashlib
import http.client
import os
import socket
import ssl
import threading

import pytest

from tests.gateway.rig import API, KEY, PATIENCE, until
from tests.upstreams import Server

both = pytest.mark.parametrize("tls", [True, False], ids=["https", "http"])


@both
def test_an_allowed_request_is_forwarded_and_recorded(rig, tls):
    api = rig.upstream(lambda call: call.reply("hello", 201, {"X-Mine": "1"}), tls=tls)
    guest = rig.sandbox(f"POST {api.url}/v1/")

    reply = guest.get(api, "/v1/%7Ea?q=private&page=2", method="POST", body=b"data", headers={"X-Yours": "private"})

    assert (reply.status, reply.text, reply.getheader("X-Mine")) == (201, "hello", "1")
    [seen] = api.requests
    assert (seen.target, seen.body, seen.headers["X-Yours"]) == ("/v1/%7Ea?q=private&page=2", b"data", "private")
    [request], [result] = rig.requests(), rig.results()
    assert request == {
        "id": 1,
        "kind": "egress.request",
        "actor": "ci-bot",
        "token": "7",
        "profile": "coding",
        "sandbox": guest.grant.sandbox,
        "task": guest.grant.task,
        "verdict": "allowed",
        "method": "POST",
        "scheme": "https" if tls else "http",
        "host": API,
        "port": api.port,
        "path": "/v1/%7Ea",
        "rule": f"POST {api.url}/v1",
        "query": ["q", "page"],
    }
    assert result["request"] == 1
    assert result["detail"].items() >= {"status": 201, "bytes_sent": 4, "bytes_received": 5}.items()
    assert "private" not in repr(rig.events)


@both
def test_a_denial_names_the_host_the_profile_and_the_event(rig, tls):
    line = rig.sandbox().open("elsewhere.example", 443 if tls else 80, tls)

    first, second = line.ask("/a"), line.ask("/b", "HEAD")

    assert (first.status, first.denied, second.status) == (403, "not_allowed", 403)
    assert "elsewhere.example" in first.text and "Profile: coding" in first.text and "Event: 1" in first.text
    assert [(e["verdict"], e["path"]) for e in rig.requests(2)] == [("denied", "/a"), ("denied", "/b")]
    assert rig.lookups == rig.dialled == []


@both
def test_any_spelling_of_a_name_gets_the_same_decision_secret_and_event(rig, tls):
    api = rig.upstream(tls=tls)
    guest = rig.sandbox(api.url, secrets=[rig.secret(api.url)])

    assert guest.open("API.Corp.Example.", api.port, tls, sni="api.CORP.example").ask().status == 200

    assert api.requests[0].headers["Host"] == f"{API}:{api.port}"
    assert api.requests[0].headers["Authorization"] == f"Bearer {KEY}"
    assert rig.requests()[0]["host"] == API


def test_upstream_connections_are_reused_but_never_between_sandboxes(rig):
    api = rig.upstream()
    one, other = rig.sandbox(api.url), rig.sandbox(api.url)

    line = one.to(api)
    assert [line.ask().status, line.ask(method="POST", body=b"{}").status, one.get(api).status] == [200] * 3
    assert api.connections == 1
    assert other.get(api).status == 200
    assert api.connections == 2


def test_pipelined_requests_are_each_decided(rig):
    api = rig.upstream(lambda call: call.reply(call.path))
    line = rig.sandbox(f"{api.url}/open").to(api)

    line.send("".join(f"GET {path} HTTP/1.1\r\nHost: HOST\r\n\r\n" for path in ("/open/1", "/shut", "/open/2")))

    assert [line.reply().status for _ in range(3)] == [200, 403, 200]
    assert [call.path for call in api.requests] == ["/open/1", "/open/2"]


@both
@pytest.mark.parametrize("chunked", [False, True])
def test_large_bodies_pass_whole_both_ways(rig, tls, chunked):
    data = os.urandom(3_000_000)

    def echo(call):
        if not chunked:
            return call.reply(call.body)
        call.start()
        for piece in [*(call.body[at : at + 999] for at in range(0, len(data), 999)), b""]:
            call.chunk(piece)

    api = rig.upstream(echo, tls=tls)
    line = rig.sandbox(api.url, secrets=[rig.secret(api.url)]).to(api)

    if chunked:
        line.start("/", "POST", {"Transfer-Encoding": "chunked"})
        pieces = [data[at : at + 100] for at in range(0, len(data), 100)]
        line.send(b"".join(b"64;note=1\r\n%b\r\n" % piece for piece in pieces) + b"0\r\nX-Trailer: 1\r\n\r\n")
    else:
        line.start("/", "POST", body=data)

    assert hashlib.sha256(line.reply().body).digest() == hashlib.sha256(data).digest()
    assert rig.results()[0]["detail"]["bytes_sent"] == len(data)


@pytest.mark.parametrize(("method", "status"), [("HEAD", 200), ("GET", 304), ("GET", 204)])
def test_replies_that_have_no_body_leave_the_connection_usable(rig, method, status):
    api = rig.upstream(lambda call: call.start(status, {} if status == 204 else {"Content-Length": 12}))
    line = rig.sandbox(api.url).to(api)

    replies = [line.ask(method=method) for _ in range(2)]

    assert [reply.status for reply in replies] == [status] * 2
    assert replies[0].getheader("Content-Length") == (None if status == 204 else "12")
    assert api.connections == 1


def test_a_client_that_expects_100_continue_gets_it(rig):
    def handler(call):
        call.start(100, {})
        call.reply(call.body)

    api = rig.upstream(handler, lazy=True)
    line = rig.sandbox(api.url).to(api).start("/", "PUT", {"Expect": "100-continue", "Content-Length": 4})

    assert line.file.readline() + line.file.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
    assert line.send(b"data").reply().text == "data"


def test_a_reply_can_come_before_the_request_is_whole(rig):
    api = rig.upstream(lambda call: call.reply("too large", 413), lazy=True)

    reply = rig.sandbox(api.url).get(api, method="POST", headers={"Content-Length": 10**9})

    assert (reply.status, reply.getheader("Connection")) == (413, "close")


@both
def test_a_client_that_sends_a_whole_denied_upload_first_still_reads_why(rig, tls):
    reply = rig.sandbox().open("elsewhere.example", 443, tls).ask(method="POST", body=bytes(5_000_000))

    assert reply.denied == "not_allowed"


def until_close(call):
    call.send(b"HTTP/1.0 200 OK\r\n\r\nall of it")
    call.last = True


def test_a_body_that_ends_with_its_connection_is_chunked_for_the_guest(rig):
    api = rig.upstream(until_close)
    line = rig.sandbox(api.url).to(api)

    assert [(reply.chunked, reply.text) for reply in (line.ask(), line.ask())] == [(True, "all of it")] * 2


def test_an_http_10_client_gets_no_chunks(rig):
    api = rig.upstream(lambda call: (call.start(), call.chunk(b"text"), call.chunk(b"")))

    raw = rig.sandbox(api.url).to(api).send("GET / HTTP/1.0\r\nHost: HOST\r\n\r\n").rest()

    assert raw.endswith(b"\r\nConnection: close\r\n\r\ntext")


def test_a_client_that_half_closes_gets_its_reply(rig):
    api = rig.upstream(tls=False)
    line = rig.sandbox(api.url).to(api).start()

    line.sock.shutdown(socket.SHUT_WR)

    assert line.reply().text == "ok"


@pytest.mark.parametrize(("method", "status", "times"), [("GET", 200, 3), ("POST", 502, 2)])
def test_only_a_repeatable_request_is_resent_when_a_kept_connection_dies(rig, method, status, times):
    def handler(call):
        call.last = len(api.requests) == 2
        if not call.last:
            call.reply()

    api = rig.upstream(handler)
    line = rig.sandbox(api.url).to(api)
    line.ask()

    assert (line.ask(method=method).status, len(api.requests)) == (status, times)


def test_bytes_that_an_upstream_sends_unasked_never_answer_the_next_request(rig):
    reply = b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\n"
    api = rig.upstream(lambda call: call.send(reply + b"true" + reply + b"fake"))
    line = rig.sandbox(api.url).to(api)

    assert [line.ask().text, line.ask().text] == ["true", "true"]


def test_a_redirect_is_decided_anew_and_leaves_the_secret_behind(rig):
    other = rig.upstream(name="files.corp.example")
    api = rig.upstream(lambda call: call.reply("", 302, {"Location": other.url}))
    secrets = [rig.secret(api.url)]
    guest = rig.sandbox(api.url, secrets=secrets)

    assert guest.get(api).getheader("Location") == other.url
    denied = guest.get(other)
    assert denied.status == 403 and "files.corp.example" in denied.text
    assert rig.sandbox(api.url, other.url, secrets=secrets).get(other).status == 200
    assert [call.headers["Authorization"] for call in other.requests] == [None]


def test_a_client_that_offers_h2_and_http_11_gets_http_11(rig):
    api = rig.upstream()
    rig.guest_trust.set_alpn_protocols(["h2", "http/1.1"])

    line = rig.sandbox(api.url).to(api)

    assert (line.sock.selected_alpn_protocol(), line.ask().status) == ("http/1.1", 200)


def test_a_client_that_offers_only_h2_is_refused_and_the_event_says_so(rig):
    api = rig.upstream()
    rig.guest_trust.set_alpn_protocols(["h2"])

    with pytest.raises(ssl.SSLError, match=r"(?i)no.application.protocol"):
        rig.sandbox(api.url).to(api)

    [event] = rig.requests()
    assert event["verdict"] == "denied" and "only HTTP/2" in event["detail"]["why"]


def test_an_upstream_that_dies_mid_body_never_looks_complete(rig):
    def sized(call):
        call.start(200, {"Content-Length": 100})
        call.send(b"part")

    def chunked(call):
        call.start()
        call.chunk(b"part")

    def reset(call):
        call.send(b"HTTP/1.1 200 OK\r\n\r\npart")
        started.wait(PATIENCE)
        call.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, (1).to_bytes(8, "little"))

    api = rig.upstream(lambda call: (handler(call), setattr(call, "last", True)))
    guest = rig.sandbox(api.url)
    for handler in (sized, chunked, reset):  # noqa: B007
        started = threading.Event()
        reply = guest.to(api).start().head()
        started.set()
        with pytest.raises(http.client.IncompleteRead):
            reply.read()

    details = [event["detail"] for event in rig.results(3)]
    assert [(detail["error"], detail["bytes_received"]) for detail in details] == [("upstream_closed", 4)] * 3


def test_a_tunnel_passes_bytes_and_half_closes(rig):
    def serve(sock):
        sock.sendall(b"the server speaks first\n")
        sock.sendall(sock.makefile("rb").read().upper())

    server = rig.enter_context(Server(serve))
    rig.change(hosts={"db.corp.example": "127.0.0.1"})
    line = rig.sandbox(f"tcp://db.corp.example:{server.port}").open("db.corp.example", server.port, tls=False)

    assert line.file.readline() == b"the server speaks first\n"
    line.send(b"select" * 100_000).sock.shutdown(socket.SHUT_WR)

    assert line.rest() == b"SELECT" * 100_000
    assert (rig.requests()[0]["scheme"], rig.requests()[0]["detail"]) == ("tcp", {"uninspected": True})
    assert rig.results()[0]["detail"]["bytes_sent"] == 600_000


def test_a_websocket_works_with_real_peers_until_its_secret_is_rotated(rig):
    from websockets.exceptions import ConnectionClosed
    from websockets.sync.client import connect
    from websockets.sync.server import serve

    def echo(peer):
        with contextlib.suppress(ConnectionClosed):
            for message in peer:
                peer.send(f"{message} {peer.request.headers['Authorization'] == f'Bearer {KEY}'}")

    with serve(echo, "127.0.0.1", 0, ssl=rig.ca.context(API)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        port = server.socket.getsockname()[1]
        rig.change(hosts={API: "127.0.0.1"})
        guest = rig.sandbox(f"GET {API}:{port}/live", secrets=[rig.secret(f"{API}:{port}")])

        with connect(f"wss://{API}:{port}/live", sock=guest.connect(API, port)[0], ssl=rig.guest_trust) as client:
            for message in ("one", "two" * 100_000):
                client.send(message)
                assert client.recv(PATIENCE) == f"{message} True"
            guest.regrant(secrets=[rig.secret(f"{API}:{port}", value="rotated")])
            with pytest.raises(ConnectionClosed):
                client.recv(PATIENCE)

        assert rig.results()[0]["detail"]["status"] == 101


def test_a_guest_that_leaves_frees_the_upstream(rig):
    def endless(call):
        call.start()
        for _ in range(100_000):
            call.chunk(bytes(65536))

    api = rig.upstream(endless)
    line = rig.sandbox(api.url).to(api).start()
    line.head()

    line.close()

    until(lambda: api.open_connections == 0)
    assert rig.results()[0]["detail"]["error"] == "guest_closed"
