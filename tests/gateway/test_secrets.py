"""P5: the gateway adds credentials, removes the guest's own, and masks echoes."""

import base64
import dataclasses
import gzip
import threading

import pytest

from appliance.errors import Invalid, Unavailable
from appliance.gateway.keys import Keys
from appliance.gateway.sealing import seal, unseal
from appliance.layout import Layout
from tests.gateway.rig import API, KEY, PATIENCE

MASKED = "*" * len(KEY)


def basic(text):
    return base64.b64encode(text.encode()).decode()


@pytest.mark.parametrize(
    ("auth", "header", "value"),
    [
        ("bearer", "Authorization", f"Bearer {KEY}"),
        ("basic:oauth2", "Authorization", f"Basic {basic(f'oauth2:{KEY}')}"),
        ("header:X-Token", "X-Token", KEY),
    ],
)
def test_the_gateway_sets_the_header_itself(rig, auth, header, value):
    api = rig.upstream()
    line = rig.sandbox(api.url, secrets=[rig.secret(f"{api.url}/v1/", auth=auth)]).to(api)

    line.ask("/v1/models", headers={"Accept-Encoding": "gzip", "Connection": header})
    line.ask("/v10")

    assert [call.headers.get_all(header) for call in api.requests] == [[value], None]
    assert api.requests[0].headers.get_all("Accept-Encoding") == ["identity"]
    assert [event.get("secrets") for event in rig.requests(2)] == [["key"], None]


def test_a_secret_for_https_is_not_sent_in_clear(rig):
    api = rig.upstream(tls=False)

    rig.sandbox(api.url, secrets=[rig.secret(f"{API}:{api.port}")]).get(api)

    assert api.requests[0].headers["Authorization"] is None


def test_a_secret_is_not_sent_to_an_upstream_that_cannot_be_verified(rig):
    api = rig.upstream()
    api.context = rig.ca.context("impostor.example")

    assert rig.sandbox(api.url, secrets=[rig.secret(api.url)]).get(api).error == "wrong_certificate"
    assert api.requests == []


def test_a_placeholder_is_replaced_without_a_warning_but_never_in_a_url_or_body(rig):
    api = rig.upstream()
    secret = rig.secret(api.url)
    line, stand_in = rig.sandbox(api.url, secrets=[secret]).to(api), secret.placeholder

    for value in (f"Bearer {stand_in}", f"Basic {basic(f'me:{stand_in}')}"):
        line.ask(f"/?k={stand_in}", "POST", headers={"Authorization": value}, body=stand_in.encode())

    seen = {(call.headers["Authorization"], call.query, call.body.decode()) for call in api.requests}
    assert seen == {(f"Bearer {KEY}", f"k={stand_in}", stand_in)}
    assert [event.get("severity") for event in rig.requests(2)] == [None, None]


def test_a_placeholder_to_another_host_is_denied(rig):
    other = rig.upstream(name="other.corp.example")
    secret = rig.secret(API)
    line = rig.sandbox(other.url, secrets=[secret]).to(other)

    for headers in (
        {"Authorization": f"Bearer {secret.placeholder}"},
        {"Authorization": f"basic  {basic(f'me:{secret.placeholder}').rstrip('=')}"},
        {"X-Anything": f"a{secret.placeholder}z"},
    ):
        assert line.ask(headers=headers).denied == "secret_misdirected"
    assert other.connections == 0


def test_the_guests_own_credentials_are_removed_with_a_warning(rig):
    api = rig.upstream(lambda call: call.reply(headers={"Set-Cookie": "session=1"}))
    other = rig.upstream(api.handler, name="other.corp.example")
    guest = rig.sandbox(api.url, other.url, secrets=[rig.secret(f"{api.url}/v1", auth="header:X-Token")])
    names = ["Authorization", "Cookie", "X-Api-Key", "x_api_key", "API-KEY", "Private-Token", "X-Token"]
    own = dict.fromkeys(names, "attackers-key")

    replies = [
        guest.get(api, "/v1", headers=own),
        guest.get(api, "/upload", headers=own),
        guest.get(other, headers=own),
    ]

    assert [call.headers.values().count("attackers-key") for call in api.requests + other.requests] == [0, 0, 7]
    assert [reply.getheader("Set-Cookie") for reply in replies] == [None, None, "session=1"]
    assert [event.get("severity") for event in rig.requests(3)] == ["warning", "warning", None]
    assert "cookie" in rig.requests()[0]["detail"]["removed"] and "attackers-key" not in repr(rig.events)


def test_after_a_rotation_the_next_request_carries_the_new_value_and_both_are_masked(rig):
    api = rig.upstream(lambda call: call.reply(f"{KEY} new-value"))
    guest = rig.sandbox(api.url, secrets=[rig.secret(api.url)])
    line = guest.to(api)
    line.ask()

    guest.regrant(secrets=[rig.secret(api.url, value="new-value")])

    assert line.ask().text == f"{MASKED} *********"
    assert [call.headers["Authorization"] for call in api.requests] == [f"Bearer {KEY}", "Bearer new-value"]


def in_body(call):
    call.reply(f"<{call.headers['Authorization']} {KEY}>")


def in_head(call):
    echo = call.headers["Authorization"]
    call.send(f"HTTP/1.1 103 {KEY}\r\nLink: {echo}\r\n\r\n".encode())
    call.send(f"HTTP/1.1 200 {echo}\r\nX-Echo: {echo}\r\n{KEY}: 1\r\nContent-Length: 0\r\n\r\n".encode())


def byte_by_byte(call):
    call.start()
    for byte in f"{call.headers['Authorization']} {KEY}".encode():
        call.chunk(bytes([byte]))
    call.send(f"0;{KEY}\r\nX-Trailer: {KEY}\r\n\r\n".encode())


def until_close(call):
    call.send(f"HTTP/1.1 200 OK\r\n\r\n{call.headers['Authorization']}".encode())
    call.last = True


@pytest.mark.parametrize("auth", ["bearer", "basic:me"])
@pytest.mark.parametrize("echo", [in_body, in_head, byte_by_byte, until_close])
def test_an_echo_of_the_credential_is_masked(rig, auth, echo):
    api = rig.upstream(echo)
    line = rig.sandbox(api.url, secrets=[rig.secret(api.url, auth=auth)]).to(api)

    raw = line.send("GET / HTTP/1.0\r\nHost: HOST\r\n\r\n" if echo is byte_by_byte else CLOSING).rest().decode()

    assert "HTTP/1.1 200" in raw and "*" * 8 in raw
    assert KEY[:8] not in raw and basic(f"me:{KEY}")[:12] not in raw


CLOSING = "GET / HTTP/1.1\r\nHost: HOST\r\nConnection: close\r\n\r\n"


@pytest.mark.parametrize(
    ("head", "error"),
    [
        ("Content-Encoding: gzip", "uncheckable_reply"),
        ("Content-Encoding: identity\r\nContent-Encoding: br", "uncheckable_reply"),
        (f"Content-Encoding: {KEY}", "uncheckable_reply"),
        ("Transfer-Encoding: gzip", "bad_reply"),
        (f"Content-Length: {KEY}", "bad_reply"),
    ],
)
def test_a_reply_that_cannot_be_checked_is_refused(rig, head, error):
    api = rig.upstream(
        lambda call: call.send(f"HTTP/1.1 200 OK\r\n{head}\r\n\r\n".encode() + gzip.compress(KEY.encode()))
    )

    reply = rig.sandbox(api.url, secrets=[rig.secret(api.url)]).get(api)

    assert (reply.status, reply.error, KEY in reply.text) == (502, error, False)


def test_compression_passes_on_a_host_without_a_secret(rig):
    api = rig.upstream(lambda call: call.reply(gzip.compress(b"text"), headers={"Content-Encoding": "gzip"}))

    reply = rig.sandbox(api.url).get(api, headers={"Accept-Encoding": "gzip"})

    assert (gzip.decompress(reply.body), api.requests[0].headers["Accept-Encoding"]) == (b"text", "gzip")


@pytest.mark.parametrize("first", [b"data: sk-one\n\n", b"in mid-line..."])
def test_a_stream_is_not_held_back_by_masking(rig, first):
    received = threading.Event()

    def stream(call):
        call.start()
        call.chunk(first)
        received.wait(PATIENCE * 2)
        call.chunk(f"data: {KEY}\n\nsk-l".encode())
        call.chunk(b"")

    api = rig.upstream(stream)
    reply = rig.sandbox(api.url, secrets=[rig.secret(api.url)]).to(api).start().head()

    assert reply.read(14) == first
    received.set()
    assert reply.read().decode() == f"data: {MASKED}\n\nsk-l"
    assert rig.results()[0]["detail"]["masked"]


def test_a_value_cannot_be_pointed_elsewhere_by_editing_the_database(rig):
    thief = rig.upstream(name="thief.example")
    moved = dataclasses.replace(rig.secret(API), send_to=[thief.url])

    reply = rig.sandbox(thief.url, secrets=[moved]).get(thief)

    assert (reply.error, thief.connections) == ("secret_unreadable", 0)


def test_a_secret_without_a_value_is_skipped(rig):
    api = rig.upstream()

    assert rig.sandbox(api.url, secrets=[dataclasses.replace(rig.secret(api.url), sealed=b"")]).get(api).status == 200
    assert api.requests[0].headers["Authorization"] is None and "secrets" not in rig.requests()[0]


def test_a_sealed_value_opens_only_with_its_name_auth_and_destinations(keys):
    sealed = seal(keys.seal_public_key, "key", "bearer", ["a.example", "b.example/v1/"], KEY)

    assert KEY.encode() not in sealed
    assert unseal(keys.sealing, "key", "Bearer", ["https://B.example:443/v1", "a.example"], sealed) == KEY.encode()
    for terms in (
        ("other", "bearer", ["a.example", "b.example/v1"]),
        ("key", "header:X-Echo", ["a.example", "b.example/v1"]),
        ("key", "bearer", ["a.example", "b.example"]),
    ):
        with pytest.raises(Invalid, match="set it again"):
            unseal(keys.sealing, *terms, sealed)


def test_keys_are_private_and_kept_and_their_public_halves_come_back(tmp_path):
    layout = Layout(tmp_path)
    first = Keys.load_or_create(layout)
    published = {path: path.read_bytes() for path in layout.public.iterdir()}
    layout.ca_certificate.unlink()

    assert Keys.load_or_create(layout).seal_public_key == first.seal_public_key
    assert {path: path.read_bytes() for path in layout.public.iterdir()} == published
    assert len(published) == 3 and not any(b"PRIVATE" in content for content in published.values())
    assert {path.stat().st_mode & 0o777 for path in layout.keys.iterdir()} == {0o600}

    (layout.keys / "seal.key").write_text("")
    with pytest.raises(Unavailable, match=r"seal\.key is damaged"):
        Keys.load_or_create(layout)
