import gzip

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from appliance.errors import Invalid
from webui.e2b import bodies


def multipart(files):
    headers = {"Content-Type": "multipart/form-data; boundary=edge"}
    return httpx.Request("POST", "http://x/", files=[("file", file) for file in files], headers=headers).read()


def cut(data, size):
    return (data[at : at + size] for at in range(0, len(data), size))


def parsed(pieces):
    return [(name, b"".join(content)) for name, content in bodies.files(pieces, "edge")]


NAMES = st.builds("{}{}".format, st.sampled_from(["/", "C:\\", "\\\\", "%1B"]), st.text('a/é"\\;\n =', max_size=8))
CONTENTS = st.lists(st.sampled_from([b"\r\n", b"--", b"edg", b"x"]), max_size=8).map(b"".join)


@settings(derandomize=True, max_examples=80, deadline=None, database=None)
@given(st.lists(st.tuples(NAMES, CONTENTS), min_size=1, max_size=3), st.integers(1, 200))
def test_files_keep_their_whole_paths_and_content_however_the_body_is_cut(files, size):
    assert parsed(cut(multipart(files), size)) == files


@pytest.mark.parametrize(
    "body", [b"", b"plain text", multipart([("a", b"content")])[:-14], b"--edge\r\nA: " + b"a" * 99_999]
)
def test_a_broken_multipart_body_is_invalid(body):
    with pytest.raises(Invalid):
        parsed([body])


def test_gzip_inflates_in_small_pieces():
    pieces = list(bodies.gunzipped(cut(gzip.compress(bytes(5 << 20)) + gzip.compress(b"end", mtime=0), 4000)))
    assert b"".join(pieces) == bytes(5 << 20) + b"end" and max(map(len, pieces)) <= 1 << 18


@pytest.mark.parametrize("body", [b"", b"plain text", gzip.compress(b"content", mtime=0)[:-3]])
def test_a_broken_gzip_body_is_invalid(body):
    with pytest.raises(Invalid, match="gzip"):
        list(bodies.gunzipped([body]))
