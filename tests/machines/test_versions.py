"""Which Firecracker restores a snapshot, and how long it is kept, on scripts that only report their versions."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from appliance.errors import Conflict
from appliance.layout import Layout
from appliance.machines.firecracker import Firecracker
from appliance.machines.fleet import Fleet
from appliance.machines.model import Shape
from appliance.machines.snapshots import Snapshots
from appliance.machines.versions import Versions

NAME = "1" * 20
WRAPPER = Path(__file__).parents[2] / "ansible/release/bin/fumehood"


def release(folder, version, snapshots="v1.0.0"):
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("firecracker", "jailer"):
        answers = f'[ "$1" = --version ] && echo "{name.title()} v{version}" || echo {snapshots}'
        (folder / name).write_text(f"#!/bin/sh\n{answers}\n")
        (folder / name).chmod(0o755)
    return Firecracker(folder)


def pause_under(layout, runtime):
    store = Snapshots(layout.snapshots, runtime)
    with store.draft() as draft:
        for file in ("state", "memory", "scratch", "system.squashfs", "image.squashfs"):
            (draft / file).write_text(file)
        store.commit(draft, NAME, Shape("sha256:" + "a" * 64), "2" * 20, "guest-1")


def kept(layout):
    return sorted(os.listdir(layout.runtimes))


@pytest.fixture
def layout(tmp_path):
    layout = Layout(tmp_path / "data")
    layout.create()
    return layout


def test_a_version_outlasts_two_upgrades_in_place_and_goes_with_its_last_snapshot(layout, tmp_path):
    pause_under(layout, Fleet(layout, release(tmp_path / "bin", "1.16.1")).runtime)
    Fleet(layout, release(tmp_path / "bin", "1.17.0")).tidy()
    assert kept(layout) == ["1.16.1", "1.17.0"]
    fleet = Fleet(layout, release(tmp_path / "bin", "1.18.0"))
    fleet.tidy()
    assert kept(layout) == ["1.16.1", "1.18.0"]
    assert Firecracker(layout.runtimes / "1.16.1").version == "1.16.1"
    fleet.snapshots.drop(NAME)
    fleet.tidy()
    assert kept(layout) == ["1.18.0"]


@pytest.mark.parametrize(
    ("version", "snapshots", "chosen"),
    [("1.17.0", "v1.0.0", "1.16.1"), ("1.16.2", "v1.1.0", "1.16.1"), ("1.16.2", "v1.0.0", "1.16.2")],
)
def test_only_a_patch_release_with_the_same_format_takes_over(layout, tmp_path, version, snapshots, chosen):
    Versions(layout.runtimes, release(tmp_path / "bin", "1.16.1")).gather(set())
    versions = Versions(layout.runtimes, release(tmp_path / "bin", version, snapshots))
    versions.gather({"1.16.1"})
    assert versions.for_snapshot("1.16.1").version == chosen


def test_a_missing_version_is_named_with_the_way_out_and_its_snapshot_stays(layout, tmp_path):
    pause_under(layout, release(tmp_path / "bin", "1.16.1"))
    fleet = Fleet(layout, release(tmp_path / "bin", "1.17.0"))
    with pytest.raises(Conflict, match=r"made by firecracker 1\.16\.1.*FUMEHOOD_OLD_FIRECRACKER"):
        fleet.restore("3" * 20, NAME, 0)
    assert [one.id for one in fleet.snapshots.paused()] == [NAME]


def test_the_firecracker_of_an_installed_release_that_kept_no_copy_is_found(layout, tmp_path, monkeypatch):
    old, new = tmp_path / "releases/0.1.0-a", tmp_path / "releases/0.2.0-b"
    pause_under(layout, release(old / "firecracker", "1.16.1"))
    current = release(new / "firecracker", "1.17.0")
    (new / "bin").mkdir()
    shutil.copy(WRAPPER, new / "bin")
    (new / "bin/python").write_text("#!/bin/sh\nprintenv FUMEHOOD_OLD_FIRECRACKER\n")
    (new / "bin/python").chmod(0o755)
    monkeypatch.setenv("FUMEHOOD_OLD_FIRECRACKER", str(tmp_path / "mistyped"))
    monkeypatch.setenv("FUMEHOOD_OLD_FIRECRACKER", subprocess.check_output([new / "bin/fumehood"], text=True))
    Fleet(layout, current).tidy()

    shutil.rmtree(old)  # The upgrade after this one removes it.
    versions = Versions(layout.runtimes, current)
    versions.gather({"1.16.1"})
    assert versions.for_snapshot("1.16.1").folder == layout.runtimes / "1.16.1"
