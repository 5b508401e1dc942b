"""A compressed reply from a host with a secret passes unchanged, unless any part of it holds the secret."""

import contextlib
import gzip
import http.client
import io
import random
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from appliance.gateway.protocol import compression
from appliance.gateway.protocol.masking import Mask
from appliance.gateway.protocol.replies import Failure
from tests.gateway.rig import KEY

SECRET, NOISE = KEY.encode(), random.Random(1).randbytes(300_000)
ECHO = b"you sent " + SECRET


def named(name):
    with gzip.GzipFile(name, "wb", fileobj=(packed := io.BytesIO())) as file:
        file.write(b"text")
    return packed.getvalue()


def fetch(rig, coding, body, status=200):
    api = rig.upstream(lambda call: call.reply(body, status, {"Content-Encoding": coding}))
    return rig.sandbox(api.url, secrets=[rig.secret(api.url)]).to(api).start()


@pytest.mark.parametrize(
    ("coding", "body"),
    [
        ("gzip", gzip.compress(NOISE) + gzip.compress(b"\0" * 5_000_000) + b"\0" * 512),
        ("X-GZIP", gzip.compress(b"")),
        ("deflate", zlib.compress(NOISE)),
        ("deflate", zlib.compress(NOISE, wbits=-15)),
        ("aws-chunked, gzip", gzip.compress(b"text")),
        *((label, b"text") for label in ("aws-chunked", "UTF-8", "none", "identity", "text/plain")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_clean_reply_arrives_byte_for_byte(rig, coding, body):
    reply = fetch(rig, coding, body).reply()

    assert (reply.getheader("Content-Encoding"), reply.body) == (coding, body)


ECHOES = {
    "content": gzip.compress(ECHO * 9),
    "a later member": gzip.compress(NOISE) + gzip.compress(ECHO * 9),
    "a member after padding": gzip.compress(b"text") + b"\0" * 99 + gzip.compress(ECHO * 9),
    "two members": gzip.compress(ECHO[:-5]) + gzip.compress(ECHO[-5:]),
    "the header": named(KEY),
    "trailing bytes": gzip.compress(NOISE) + ECHO,
}


@pytest.mark.parametrize("where", ECHOES)
def test_an_echo_of_the_secret_does_not_arrive(rig, where):
    received = b""
    try:
        assert fetch(rig, "gzip", ECHOES[where]).reply().error == "uncheckable_reply"
    except http.client.IncompleteRead as cut:
        received = cut.partial

    assert len(received) <= len(gzip.compress(NOISE)) and "holds the secret" in rig.results()[0]["detail"]["why"]


@pytest.mark.parametrize(("coding", "status"), [("br", 200), ("zstd", 200), ("gzip, gzip", 200), ("gzip", 206)])
def test_what_cannot_be_decoded_is_refused(rig, coding, status):
    assert fetch(rig, coding, gzip.compress(b"text"), status).reply().error == "uncheckable_reply"


def test_a_compressed_stream_is_not_held_up(rig):
    packer = zlib.compressobj(wbits=31)
    first = packer.compress(b"data: one\n\n") + packer.flush(zlib.Z_SYNC_FLUSH)
    api = rig.upstream(
        lambda call: (call.start(200, {"Content-Encoding": "gzip"}), call.send(first), call.sock.recv(1))
    )

    assert rig.sandbox(api.url, secrets=[rig.secret(api.url)]).to(api).start().head().read(len(first)) == first


def passed(body, size):
    """What a Checker lets go of a body that arrives in pieces, and whether that was all."""
    checker, out = compression.Checker(Mask([SECRET]), deflate=False), b""
    with contextlib.suppress(Failure):
        for start in range(0, len(body), size):
            list(checker.check(body[start : start + size]))
            out += checker.take(start + size >= len(body))
        return out, True
    return out, False


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.binary(max_size=200), st.booleans(), st.integers(0, 9), st.integers(1, 60))
def test_nothing_that_is_let_go_decodes_to_any_part_of_the_secret(before, echoes, level, size):
    body = gzip.compress(before + SECRET * echoes + b" after", level)

    out, whole = passed(body, size)

    assert whole != echoes and body.startswith(out) and (echoes or out == body)
    assert whole or before.startswith(zlib.decompressobj(31).decompress(out))


def test_work_and_memory_are_bounded(monkeypatch):
    monkeypatch.setattr(compression, "FREE_BYTES", 1 << 20)
    bomb = gzip.compress(b"\0" * (20 << 20))
    assert not passed(bomb, len(bomb))[1]

    monkeypatch.undo()
    assert len(list(compression.Checker(Mask([SECRET]), deflate=False).check(bomb))) >= 79  # One pause for each step.
    start = zlib.compressobj(wbits=31)
    empty_blocks = start.compress(b"unfinished") + start.flush(zlib.Z_SYNC_FLUSH) + b"\0\0\0\xff\xff" * 400_000
    assert not passed(empty_blocks, 65536)[1]


def test_a_second_deflate_stream_is_refused():
    with pytest.raises(Failure, match="after the end"):
        list(compression.Checker(Mask([SECRET]), deflate=True).check(zlib.compress(b"a") + zlib.compress(SECRET * 9)))
