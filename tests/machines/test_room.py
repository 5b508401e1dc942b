"""Saves that run side by side do not count on the same free space."""

import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest

from appliance.errors import Unavailable
from appliance.machines.room import MIB, Room


@pytest.fixture
def disk(monkeypatch):
    usage = SimpleNamespace(free=1128 * MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    return usage


def take(room, mib):
    with room.claim(mib * MIB):
        return "taken"


def test_the_reserve_is_never_given_out(disk, tmp_path):
    assert take(Room(tmp_path), 1000) == "taken"
    with pytest.raises(Unavailable, match="needs up to 1001 MiB, 1128 MiB are free, and it keeps 128 MiB"):
        take(Room(tmp_path), 1001)


@pytest.mark.parametrize("left_behind", [100, 500])
def test_a_save_waits_for_another_and_then_sees_what_is_left(disk, tmp_path, left_behind):
    room = Room(tmp_path)
    with ThreadPoolExecutor(1) as pool:
        with room.claim(600 * MIB):
            assert take(room, 400) == "taken"
            second = pool.submit(take, room, 600)
            assert not wait([second], 0.1).done
            disk.free -= left_behind * MIB
        assert isinstance(second.exception(30), Unavailable) is (left_behind == 500)
