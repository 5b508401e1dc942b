"""The cache of what is slow to build."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from appliance.errors import Unavailable
from appliance.images.cache import cached, fingerprint


@pytest.fixture(autouse=True)
def shelf(tmp_path, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_CACHE", str(tmp_path))
    return tmp_path / "thing"


def write(folder):
    (folder / "file").write_text("whole")


def test_callers_at_once_share_one_build():
    waiting, builds = threading.Semaphore(0), []

    def build(folder):
        builds.append(folder)
        assert all(waiting.acquire(timeout=30) for _ in range(3))
        write(folder)

    with ThreadPoolExecutor(4) as pool:
        folders = list(pool.map(lambda _: cached("thing", "key", build, lambda step: waiting.release()), range(4)))
    assert len(builds) == 1
    assert [(folder / "file").read_text() for folder in folders] == ["whole"] * 4


def test_a_failed_build_leaves_nothing_and_names_the_cause(shelf):
    def build(folder):
        write(folder)
        raise OSError(28, "No space left on device")

    with pytest.raises(Unavailable, match="No space left on device"):
        cached("thing", "key", build)
    assert os.listdir(shelf) == [".lock"]


def test_a_new_build_evicts_only_what_has_long_been_unused(shelf):
    for key in ("idle", "used"):
        cached("thing", key, write)
    for key in ("idle", "used"):
        os.utime(shelf / key, (0, 0))
    cached("thing", "used", pytest.fail)
    cached("thing", "new", write)
    assert sorted(os.listdir(shelf)) == [".lock", "new", "used"]


def test_a_fingerprint_keeps_its_inputs_apart():
    assert fingerprint("ab", "c") != fingerprint("a", "bc")
