"""A byte range gives the same bytes as that part of the whole, masked file."""

import re

import pytest

from tests.gateway.rig import KEY

FILE = f"{KEY}{'abcdefghi ' * 6}{KEY}\n{'0123456789' * 6}{KEY}".encode()
MASKED = FILE.replace(KEY.encode(), b"*" * len(KEY))
SIZE = len(FILE)


def serve(call, most=SIZE, total=SIZE, chunked=False):
    """Serves FILE as web servers do, with at most `most` bytes in a part."""
    asked = re.fullmatch(r"(?:\w+=)?(\d*)-(\d*)", call.headers["X-Ms-Range"] or call.headers["Range"] or "")
    if not asked or call.headers["If-Range"] not in (None, '"v1"'):
        return call.reply(FILE)
    first = int(asked[1]) if asked[1] else max(0, SIZE - int(asked[2]))
    last = min(int(asked[2]) if asked[1] and asked[2] else SIZE, SIZE - 1, first + most - 1)
    if first >= SIZE:
        return call.reply(b"", 416, {"Content-Range": f"bytes */{SIZE}"})
    headers = {"Content-Range": f"bytes {first}-{last}/{total}", "Content-MD5": "of-the-part"}
    if not chunked:
        return call.reply(FILE[first : last + 1], 206, headers)
    call.start(206, {**headers, "Transfer-Encoding": "chunked"})
    for at in range(first, last + 1, 7):
        call.chunk(FILE[at : min(at + 7, last + 1)])
    return call.chunk(b"")


def line_to(rig, handler=serve):
    api = rig.upstream(handler)
    return rig.sandbox(api.url, secrets=[rig.secret(api.url)]).to(api)


@pytest.mark.parametrize("chunked", [False, True])
def test_closed_open_and_suffix_ranges_are_parts_of_the_masked_file(rig, chunked):
    line = line_to(rig, lambda call: serve(call, chunked=chunked))
    cases = {f"{at}-{at + 4}": (at, min(at + 5, SIZE)) for at in range(0, SIZE, 3)}
    cases |= {f"{at}-": (at, SIZE) for at in (0, 5, 90, SIZE - 1)}
    cases |= {f"-{size}": (max(0, SIZE - size), SIZE) for size in (1, 10, SIZE - 5, SIZE + 5)}

    for asked, (start, stop) in cases.items():
        reply = line.ask(headers={"Range": f"bytes={asked}"})

        assert (reply.status, reply.body) == (206, MASKED[start:stop])
        assert reply.getheader("Content-Range") == f"bytes {start}-{stop - 1}/{SIZE}"
        assert reply.getheader("Content-MD5") is None


@pytest.mark.parametrize("start", [SIZE, SIZE + 5, SIZE + 500])
def test_resuming_a_finished_download_is_told_so(rig, start):
    reply = line_to(rig).ask(headers={"Range": f"bytes={start}-"})

    assert (reply.status, reply.body, reply.getheader("Content-Range")) == (416, b"", f"bytes */{SIZE}")


def test_if_range_head_and_azures_header(rig):
    line = line_to(rig)

    assert line.ask(headers={"Range": "bytes=5-", "If-Range": '"v1"'}).body == MASKED[5:]
    assert line.ask(headers={"Range": "bytes=5-", "If-Range": '"v0"'}).body == MASKED
    assert line.ask(method="HEAD", headers={"Range": "bytes=5-9"}).getheader("Content-Length") == "5"
    assert line.ask(headers={"x-ms-range": "bytes=5-24"}).body == MASKED[5:25]


@pytest.mark.parametrize("asked", ["bytes=0-9,10-19", "bytes=9-2", "bytes=-0", f"bytes=0-{'9' * 30}"])
def test_several_ranges_or_a_faulty_one_get_the_whole_file(rig, asked):
    api = rig.upstream(serve)

    reply = rig.sandbox(api.url, secrets=[rig.secret(api.url)]).get(api, headers={"Range": asked})

    assert (reply.status, reply.body, api.requests[0].headers["Range"]) == (200, MASKED, None)


def test_a_server_that_ignores_the_range_sends_the_whole_file(rig):
    reply = line_to(rig, lambda call: call.reply(FILE)).ask(headers={"Range": "bytes=5-9"})

    assert (reply.status, reply.body) == (200, MASKED)


def test_a_server_that_sends_less_than_was_asked_can_be_followed_to_the_end(rig):
    line, got = line_to(rig, lambda call: serve(call, most=45)), b""

    while len(got) < SIZE:
        reply = line.ask(headers={"Range": f"bytes={len(got)}-"})
        assert reply.status == 206
        got += reply.body

    assert got == MASKED


def test_a_part_of_a_file_of_unknown_size(rig):
    reply = line_to(rig, lambda call: serve(call, total="*")).ask(headers={"Range": "bytes=75-84"})

    assert (reply.body, reply.getheader("Content-Range")) == (MASKED[75:85], "bytes 75-84/*")


@pytest.mark.parametrize(("method", "asked"), [("GET", "items=1-9"), ("GET", "1-9"), ("POST", "bytes=1-9")])
def test_a_part_that_could_not_be_widened_is_refused(rig, method, asked):
    assert line_to(rig).ask(method=method, headers={"Range": asked}).error == "uncheckable_reply"


@pytest.mark.parametrize(
    ("headers", "error"),
    [
        ({"Content-Range": f"bytes 1-9/{SIZE}"}, "uncheckable_reply"),
        ({"Content-Range": f"bytes 0-8/{SIZE}"}, "uncheckable_reply"),
        ({"Content-Type": "multipart/byteranges; boundary=x"}, "uncheckable_reply"),
        ({"Content-Range": f"bytes 0-99/{SIZE}"}, "upstream_closed"),
    ],
)
def test_a_part_without_its_margins_is_refused(rig, headers, error):
    line = line_to(rig, lambda call: call.reply(FILE[:9], 206, headers))

    assert line.ask(headers={"Range": "bytes=1-8"}).error == error


def test_an_apis_own_unit_and_hosts_without_a_secret_are_left_alone(rig):
    paged = line_to(rig, lambda call: call.reply(call.headers["Range"], 206, {"Content-Range": "0-9/50"}))
    other = rig.upstream(name="other.example")
    rig.sandbox(other.url).get(other, headers={"Range": "bytes=5-9,20-"})

    assert paged.ask(headers={"Range": "0-9"}).body == b"0-9"
    assert other.requests[0].headers["Range"] == "bytes=5-9,20-"
