"""Seeded properties of the masker and the framing, and every input that the fuzzer starts from."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from appliance.gateway.protocol.bodies import Chunked
from appliance.gateway.protocol.hello import Hello, parse_hello
from appliance.gateway.protocol.masking import Mask, Masker
from tests.fuzz import targets

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None, phases=[Phase.generate])

few_letters = st.text("aabb*\n", max_size=6).map(str.encode)


@seeded
@given(st.lists(few_letters, min_size=3, max_size=12))
def test_any_split_of_any_reply_is_masked_exactly(parts):
    targets.masker(b"|".join(parts))


@seeded
@given(st.text("ab*", min_size=1, max_size=6).map(str.encode), st.lists(few_letters, max_size=8))
def test_only_what_could_begin_the_secret_is_held_back_in_a_pause(secret, pieces):
    masker, seen, passed = Masker(Mask([secret])), b"", 0
    for piece in pieces:
        seen, passed = seen + piece, passed + len(masker.feed(piece) + masker.release())
        assert len(seen) - passed == max(n for n in range(len(secret)) if seen.endswith(secret[:n]))


@seeded
@given(st.lists(few_letters, max_size=8))
def test_what_is_held_back_while_bytes_flow_tells_nothing_of_the_secret(pieces):
    one, other = Masker(Mask([b"abab"])), Masker(Mask([b"zzzz"]))

    assert [len(one.feed(piece)) for piece in pieces] == [len(other.feed(piece)) for piece in pieces]


@seeded
@given(st.lists(st.binary(min_size=1, max_size=40), max_size=6), st.binary(max_size=9), st.integers(1, 99))
def test_a_chunked_body_ends_where_it_says_however_it_is_split(pieces, after, step):
    wire = b"".join(b"%03X;a=b\r\n%b\r\n" % (len(piece), piece) for piece in pieces) + b"0\r\nA: b\r\n\r\n"

    assert targets.decode(Chunked(), wire + after, step) == (b"".join(pieces), after)
    targets.decode(short := Chunked(), wire[:-1], step)
    assert not short.done


def test_a_flood_of_tiny_chunks_is_taken_in_portions():
    wire = b"1\r\nx\r\n" * 40_000

    assert len(Chunked().feed(wire)[0]) <= 256
    assert targets.decode(Chunked(), wire, len(wire)) == (b"x" * 40_000, b"")


NASTY = [b"\r", b"\n", b"\r\n", b" ", b"\t", b"\0", b":", b"0", b"_", b"Content-Length: 1\r\n", b"Host: b\r\n", b""]


@seeded
@given(
    st.sampled_from(targets.SEEDS[targets.request]),
    st.lists(st.tuples(st.integers(0, 110), st.sampled_from(NASTY)), max_size=2),
)
def test_what_is_forwarded_reads_as_the_one_request_that_policy_saw(data, edits):
    for at, insert in edits:
        data = data[:at] + insert + data[at + (not insert) :]
    targets.request(data)


def test_a_hello_is_read_whole_or_in_fragments():
    whole = targets.client_hello()
    fragments = b"".join(
        b"\x16\x03\x01%b%b" % (len(part).to_bytes(2), part) for part in (whole[5:7], whole[7:90], whole[90:])
    )

    assert parse_hello(whole) == parse_hello(fragments) == Hello(b"a.example", (b"h2", b"http/1.1"))
    assert {parse_hello(fragments[:size]) for size in range(len(fragments))} == {None}


@pytest.mark.parametrize("target", targets.SEEDS, ids=lambda target: target.__name__)
def test_the_fuzzers_seeds_and_findings_pass(target):
    for seed in targets.SEEDS[target]:
        target(seed)
        assert target is not targets.request or targets.forwarded(seed, 1)
