"""The store of snapshots and templates, on small files."""

import os
import shutil
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from appliance.errors import Conflict, NotFound
from appliance.machines import files, snapshots
from appliance.machines.model import Shape
from appliance.machines.snapshots import Snapshots

SHAPE = Shape("sha256:" + "a" * 64)
NAME = "1" * 20


def store_in(folder, **changes):
    return Snapshots(folder, SimpleNamespace(**{"name": "qemu", "version": "7.2.1", "processor": "one"} | changes))


def save(store, name=NAME, shape=SHAPE):
    with store.draft() as draft:
        for file in ("state", "memory", "scratch", "system.squashfs", "image.squashfs"):
            (draft / file).write_bytes(file.encode() * 1000)
        return store.commit(draft, name, shape, "2" * 20, "guest-1")


def test_a_templates_name_covers_all_that_it_depends_on(tmp_path):
    shapes = [{}, {"image": "sha256:" + "b" * 64}, {"vcpus": 2}, {"memory_mib": 256}, {"disk_mib": 64}]
    runtimes = [{"name": "firecracker"}, {"version": "7.2.2"}, {"processor": "other"}]
    names = [store_in(tmp_path).template_name(replace(SHAPE, **change), "guest-1") for change in shapes]
    names += [store_in(tmp_path, **change).template_name(SHAPE, "guest-1") for change in runtimes]
    names.append(store_in(tmp_path).template_name(SHAPE, "guest-2"))
    assert len(set(names)) == len(names)
    assert store_in(tmp_path).template_name(SHAPE, "guest-1") == names[0]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"name": "firecracker"}, "now runs firecracker"),
        ({"version": "10.0.0"}, "made by qemu 7.2.1"),
        ({"processor": "other"}, "another kind of CPU"),
    ],
)
def test_a_snapshot_that_this_host_cannot_restore_is_refused_with_the_cause(tmp_path, change, said):
    save(store_in(tmp_path))
    with pytest.raises(Conflict, match=said):
        store_in(tmp_path, **change).usable(NAME)
    assert store_in(tmp_path, version="7.2.9").usable(NAME).shape == SHAPE


@pytest.mark.parametrize("file", ["state", "memory", "scratch", "snapshot.json"])
@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 10)], ids=["missing", "short"])
def test_damage_is_noticed(tmp_path, file, harm):
    store = store_in(tmp_path)
    harm(save(store).folder / file)
    with pytest.raises(Conflict, match="damaged"):
        store.usable(NAME)


def test_damage_that_left_no_mark_is_noticed_after_a_restart(tmp_path):
    memory = save(store_in(tmp_path)).folder / "memory"
    before = memory.stat()
    memory.write_bytes(b"M" + memory.read_bytes()[1:])
    os.utime(memory, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(Conflict, match="damaged"):
        store_in(tmp_path).usable(NAME)


def test_a_snapshot_survives_being_copied_and_a_draft_does_not_survive_a_restart(tmp_path):
    (tmp_path / "old" / ".unfinished").mkdir(parents=True)
    (tmp_path / "old" / ".unfinished" / "memory").touch()
    save(store_in(tmp_path / "old"))
    shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copy)
    assert store_in(tmp_path / "new").usable(NAME).shape == SHAPE
    assert os.listdir(tmp_path / "new") == [NAME]


def test_stale_idle_and_surplus_templates_are_evicted_but_no_paused_vm(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "MOST_TEMPLATES", 2)
    store, now = store_in(tmp_path), time.time()

    def template(age, guest="guest-1", **changes):
        shape = replace(SHAPE, **changes)
        folder = save(store, store.template_name(shape, guest), shape).folder
        os.utime(folder, (now - age, now - age))
        return folder.name

    kept = [template(10), template(20, vcpus=2)]
    template(30, vcpus=3)
    template(0, guest="guest-0")
    template(0, image="sha256:" + "b" * 64)
    save(store)
    store.evict_templates("guest-1", [SHAPE.image], now)
    assert sorted(os.listdir(tmp_path)) == sorted([*kept, NAME])
    store.evict_templates("guest-1", [SHAPE.image], now + snapshots.TEMPLATE_IDLE_SECONDS)
    assert [snapshot.id for snapshot in store.paused()] == os.listdir(tmp_path) == [NAME]
    store.drop(NAME)
    with pytest.raises(NotFound):
        store.usable(NAME)


@pytest.mark.parametrize("copy", [files.clone, files.compact])
def test_a_copy_keeps_its_holes_and_its_bound(tmp_path, copy):
    with open(tmp_path / "source", "w+b") as source:
        for offset in (0, files.BLOCK - 2, 5_000_000, (16 << 20) - 2, 30 << 20):
            os.pwrite(source.fileno(), b"data", offset)
        copy(source.fileno(), tmp_path / "copy", 16 << 20)
    (tmp_path / "dense").write_bytes(expected := (tmp_path / "source").read_bytes()[: 16 << 20])
    assert (tmp_path / "copy").read_bytes() == expected
    assert (tmp_path / "copy").stat().st_blocks * 512 < 1 << 20
    assert files.checksum(tmp_path / "copy") == files.checksum(tmp_path / "dense")
