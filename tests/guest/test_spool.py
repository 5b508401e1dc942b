import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rootfs.agent.spool import BLOCK, Spool, Stream

DATA = os.urandom(12 * BLOCK)


@pytest.fixture
def spool(tmp_path):
    spool = Spool(str(tmp_path), 4 * BLOCK)
    yield spool
    os.close(spool.file)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.lists(st.integers(1, 2 * BLOCK), max_size=6), st.integers(0, 6 * BLOCK), st.integers(0, 6 * BLOCK), st.booleans()
)
def test_any_slice_reads_back_as_it_was_written(tmp_path_factory, sizes, limit, offset, closed):
    spool = Spool(str(tmp_path_factory.getbasetemp() / "spool"), 8 * BLOCK)
    stream, at = Stream(spool, limit), 0
    for size in sizes:
        stream.append(DATA[at : at + size])
        at += size
    if closed:
        stream.close()
    expected = DATA[: min(at, limit)][offset : offset + 2 * BLOCK]
    assert stream.read(offset, 2 * BLOCK) == (expected, offset + len(expected))
    assert stream.truncated == (at > limit)
    os.close(spool.file)


def test_ended_commands_make_room_for_ever_and_say_so(spool):
    streams = [Stream(spool, len(DATA)) for _ in range(10)]
    for stream in streams:
        stream.append(DATA[: 3 * BLOCK])
        stream.close()
    assert streams[-1].read(0, len(DATA)) == (DATA[: 3 * BLOCK], 3 * BLOCK) and not streams[-1].lost(0)
    assert streams[0].read(0, len(DATA)) == (b"", 3 * BLOCK) and streams[0].lost(0)


def test_what_was_read_goes_before_what_was_not(spool):
    unread, followed = Stream(spool, len(DATA)), Stream(spool, len(DATA))
    unread.append(DATA[: 2 * BLOCK])
    unread.close()
    for at in range(0, len(DATA), BLOCK):
        followed.append(DATA[at : at + BLOCK])
        assert followed.read(at, BLOCK)[0] == DATA[at : at + BLOCK]
    assert unread.read(0, len(DATA))[0] == DATA[: 2 * BLOCK]


def test_unread_output_of_a_running_command_is_never_taken(spool):
    first, second = Stream(spool, len(DATA)), Stream(spool, len(DATA))
    first.append(DATA[: 5 * BLOCK])
    second.append(DATA)
    assert first.read(0, len(DATA))[0] == DATA[: 5 * BLOCK] and not first.truncated
    assert second.read(0, len(DATA))[0] == DATA[:BLOCK] and second.truncated
