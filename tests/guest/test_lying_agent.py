"""The client against an agent that lies, stalls and floods."""

import contextlib
import itertools
import json
import socket
import struct
import threading
import time

import pytest

from appliance.errors import NotFound, TooLarge
from appliance.machines.guest import MAX_OUTPUT_BYTES, Guest, GuestMisbehaved, GuestUnreachable

ENTRY = {"path": "/a", "kind": "file", "size": 1, "mode": 0, "owner": "", "group": "", "modified": 0, "link_target": ""}
OUTPUT = {"stdout_size": 0, "stdout_offset": 0, "stderr_offset": 0, "truncated": False, "exit": None}
EXIT = {"code": 0, "timed_out": False, "seconds": 1}


def frame(document, data=b""):
    head = document if isinstance(document, bytes) else json.dumps(document).encode()
    return struct.pack("!II", len(head), len(data)) + head + data


def liar(*scripts, patience=20.0):
    """A guest whose agent answers its nth connection with the pieces of the nth script."""
    scripts = iter(scripts)

    def serve(connection, script):
        with connection, contextlib.suppress(OSError):
            connection.recv(1 << 16)
            for piece in script:
                connection.sendall(piece)

    def connect():
        ours, theirs = socket.socketpair()
        threading.Thread(target=serve, args=(theirs, next(scripts)), daemon=True).start()
        return ours

    return Guest(connect, patience)


def slowly(pieces, pause=0.02):
    for piece in pieces:
        time.sleep(pause)
        yield piece


def test_the_honest_replies_that_the_lies_start_from_pass():
    assert liar([frame(ENTRY)]).stat("a").name == "a"
    assert liar([frame(OUTPUT | {"exit": EXIT})]).read("c").exit.code == 0
    assert list(liar([frame({"base": "/", "entries": [ENTRY]})]).glob(["*"])) == ["a"]


@pytest.mark.parametrize(
    "reply",
    [
        struct.pack("!II", 2**31, 0),
        struct.pack("!II", 2, 2**31),
        struct.pack("!II", 0, 0),
        frame(b"", b"bytes"),
        frame(b"{"),
        frame(b"\xff"),
        frame(b"[" * 60_000),
        frame(b'{"size": ' + b"9" * 10_000 + b"}"),
        frame([]),
        frame({"error": []}),
        frame({"error": "forbidden"}),
        *(frame(ENTRY | {"path": path}) for path in ("", "a", "/../a", "/a/", "/a\0", "/\ud800", "/" + "a" * 5000, 1)),
        *(frame(ENTRY | {"size": size}) for size in (-1, True, "1", 1.0, 2**64, None)),
        *(frame(ENTRY | {"modified": when}) for when in (float("nan"), float("inf"), -1, 10**400)),
        frame(ENTRY | {"kind": "bomb"}),
    ],
    ids=itertools.count(),
)
def test_a_malformed_reply_is_misbehaviour(reply):
    with pytest.raises(GuestMisbehaved):
        liar([reply]).stat("a")


@pytest.mark.parametrize(
    ("lie", "data"),
    [
        ({"stdout_size": 5}, b"x"),
        ({"stdout_size": 1}, b"x"),
        ({"stderr_offset": MAX_OUTPUT_BYTES + 1}, b""),
        ({"exit": EXIT | {"code": 256}}, b""),
        ({"exit": 0}, b""),
    ],
)
def test_output_must_add_up(lie, data):
    with pytest.raises(GuestMisbehaved):
        liar([frame(OUTPUT | lie, data)]).read("c")


def test_output_never_passes_the_cap():
    reply = frame(OUTPUT | {"stdout_size": 1, "stdout_offset": MAX_OUTPUT_BYTES + 1}, b"x")
    with pytest.raises(GuestMisbehaved):
        liar([reply]).read("c", MAX_OUTPUT_BYTES)


@pytest.mark.parametrize("paths", [["/a", "/b", "/c"], ["/"], ["/w/../../etc/passwd"]])
def test_artifacts_are_bounded_and_named_safely(paths):
    with pytest.raises(GuestMisbehaved):
        liar([frame({"base": "/w", "entries": [ENTRY | {"path": path} for path in paths]})]).glob(["*"], most=2)


def test_an_errors_words_are_short_and_cannot_steer_a_terminal():
    with pytest.raises(NotFound) as caught:
        liar([frame({"error": "not_found", "message": "\x1b[2J\n\ud800" + "x" * 9000})]).stat("a")
    assert str(caught.value).isprintable() and len(str(caught.value)) < 600


@pytest.mark.parametrize("script", [[], [frame(ENTRY)[:-1]], slowly(bytes([byte]) for byte in frame(ENTRY))])
def test_silence_and_trickles_end_at_the_deadline(script):
    with pytest.raises(GuestUnreachable):
        liar(script, patience=0.2).stat("a")


def test_a_download_stops_at_its_limit_whatever_size_was_announced():
    endless = itertools.chain([frame({"size": 1})], itertools.repeat(frame(b"", bytes(1000)), 100))
    with pytest.raises(TooLarge):
        list(liar(endless).get("a", 50_000))


def test_a_download_that_is_cut_short_is_an_error():
    with pytest.raises(GuestUnreachable):
        list(liar([frame({"size": 1}), frame(b"", b"x")]).get("a", 10))


def test_a_download_that_trickles_is_given_up():
    trickle = slowly([frame({"size": 1}), *[frame(b"", b"x")] * 100, frame({})])
    with pytest.raises(GuestUnreachable, match="in time"):
        list(liar(trickle, patience=0.3).get("a", 1000))


def test_an_agent_that_cuts_long_polls_short_cannot_make_its_caller_spin(monkeypatch):
    naps = []
    monkeypatch.setattr(
        "appliance.machines.guest.client.time", type("Clock", (), {"monotonic": float, "sleep": naps.append})
    )
    liar([frame(OUTPUT)]).read("c", wait=10)
    assert naps == [0.25]


def test_waiting_outlasts_a_reset_and_a_hanging_connection():
    liar([], slowly([b""], pause=5), [frame({})], [frame({})]).wait_ready(30)


def test_waiting_ends_with_the_cause():
    def refuse():
        raise ConnectionRefusedError(111, "Connection refused")

    with pytest.raises(GuestUnreachable, match=r"not ready within 0\.1 s.*refused"):
        Guest(refuse).wait_ready(0.1)
