"""The launcher's socket: who may call, what it takes, and how it fails. No guest has to boot."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import asdict, replace

import pytest

from appliance.errors import Conflict, Invalid, NotFound, Unavailable
from appliance.layout import Owners
from appliance.machines import wire
from appliance.machines.calls import permitted
from appliance.machines.client import Launcher, LauncherDown, Shape
from appliance.processes import launcher as launcher_process
from appliance.unixsockets import short_name
from tests.machines.fixtures import launcher, shape  # noqa: F401
from tests.machines.launchers import new_id

# ruff: noqa: F811

pytestmark = pytest.mark.vm

SHAPE = asdict(Shape("sha256:" + "0" * 64))
START = {"call": "start", "vm_id": "a" * 20, "shape": SHAPE, "deadline": 1e10, "cold": False}


def ask(launcher, request):
    with socket.socket(socket.AF_UNIX) as connection, short_name(launcher.socket_path) as name:
        connection.connect(name)
        connection.sendall((request if isinstance(request, bytes) else json.dumps(request).encode()) + b"\n")
        return wire.receive(connection, 1 << 20)[0]


@pytest.mark.parametrize(
    "request_",
    [
        b"not json",
        b"[]",
        b"[" * 4000,
        b" " * 5000 + b'{"call": "status"}',
        {"call": "__init__"},
        {"call": ["status"]},
        {"call": "install_image"},
        {"call": "stop", "vm_id": "../snapshots"},
        {"call": "stop", "vm_id": "a" * 20 + "\n"},
        {"call": "drop_snapshot", "snapshot_id": ".."},
        {"call": "remove_image", "digest": "sha256:../guest/system"},
        {"call": "set_time_left", "vm_id": "a" * 20, "seconds": -1},
        START | {"kernel": "kernel"},
        START | {"deadline": float("nan")},
        START | {"cold": "yes"},
        START | {"shape": SHAPE | {"vcpus": "1,maxcpus=9"}},
        START | {"shape": SHAPE | {"vcpus": True}},
        START | {"shape": SHAPE | {"memory_mib": 1}},
        START | {"shape": SHAPE | {"disk_mib": 1 << 60}},
        START | {"shape": SHAPE | {"image": "base.squashfs"}},
    ],
    ids=lambda request: str(request)[-40:],
)
def test_it_takes_only_ids_digests_and_bounded_numbers(launcher, request_):
    assert ask(launcher, request_)["error"] == "invalid"
    assert not (launcher.layout.vms / START["vm_id"]).exists()


def test_a_start_that_fails_leaves_nothing(launcher):
    with pytest.raises(NotFound, match="not installed"):
        launcher.start(vm_id := new_id(), Shape(**SHAPE), time.time() + 60)
    assert vm_id not in [machine.id for machine in launcher.machines()]
    assert not (launcher.layout.vms / vm_id).exists()


def test_an_id_belongs_to_one_shape_and_a_vm_that_had_egress_is_no_template(launcher, shape):
    launcher.start(vm_id := new_id(), shape, time.time() + 60, cold=True)
    try:
        with pytest.raises(Conflict, match="another shape"):
            launcher.start(vm_id, replace(shape, vcpus=2), time.time() + 60)
        launcher.egress(vm_id).close()
        with pytest.raises(Conflict, match="cannot be a template"):
            launcher.save_template(vm_id)
    finally:
        launcher.stop(vm_id)


def test_a_save_that_fails_lets_the_vm_run_on(launcher, shape):
    launcher.start(vm_id := new_id(), shape, time.time() + 60, cold=True)
    try:
        scratch = launcher.layout.vms / vm_id / "root" / "scratch"
        scratch.unlink()
        scratch.symlink_to(launcher.layout.images / "guest" / "initramfs")
        with pytest.raises(Unavailable, match="scratch in the jail has been replaced"):
            launcher.save(vm_id, new_id(), keep_running=False)
        assert next(machine for machine in launcher.machines() if machine.id == vm_id).alive
        assert not (launcher.layout.vms / vm_id / "paused").exists()
        assert launcher.snapshots() == [] and not list(launcher.layout.snapshots.glob(".*"))
    finally:
        launcher.stop(vm_id)


def test_images_are_copied_under_their_digest(launcher, tmp_path):
    (tmp_path / "image").write_bytes(content := b"hsqs" + os.urandom(1000))
    digest = launcher.install_image(tmp_path / "image")
    assert digest == f"sha256:{hashlib.sha256(content).hexdigest()}" and digest in launcher.images()
    (tmp_path / "image").write_bytes(b"changed by its sender")
    assert (launcher.layout.images / f"{digest[7:]}.squashfs").read_bytes() == content
    with pytest.raises(Invalid, match="squashfs"):
        launcher.install_image(tmp_path / "image")
    for _ in range(2):
        launcher.remove_image(digest)
    assert digest not in launcher.images()


def test_each_process_may_make_only_its_own_calls():
    owners = Owners(web=70001, worker=70002, gateway=70003, group=70000, ingress=70004)
    calls = ("status", "machines", "agent", "egress", "start", "stop", "save", "install_image", "console")
    allowed = {uid: {call for call in calls if permitted(uid, call, owners)} for uid in range(70001, 70006)}
    assert allowed == {
        owners.web: {"status", "machines", "agent"},
        owners.worker: set(calls),
        owners.gateway: {"status", "egress"},
        owners.ingress: {"agent"},
        70005: set(),
    }
    assert not permitted(owners.worker, "status", None)


def test_a_client_without_a_launcher_says_so(tmp_path):
    with pytest.raises(LauncherDown, match="not answering"):
        Launcher(tmp_path / "launcher.sock").status()


def test_nobody_clears_away_the_vms_of_a_running_launcher(launcher):
    with pytest.raises(Conflict, match="another launcher"):
        launcher_process.stop_all(launcher.layout)


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({}, "another launcher is running"),
        ({"PATH": "/nonexistent"}, "is not installed; install it with: sudo apt-get install qemu-system"),
        ({"FUMEHOOD_RUNTIME": "qemo"}, 'did you mean "qemu"?'),
        ({"FUMEHOOD_RUNTIME": "firecracker", "FUMEHOOD_FIRECRACKER": "/nonexistent"}, "Firecracker cannot run here"),
        ({"FUMEHOOD_DATA": "/nonexistent/data"}, "fumehood init"),
    ],
)
def test_a_launcher_that_cannot_start_says_why_in_one_line(launcher, variables, said):
    usual = {"FUMEHOOD_DATA": str(launcher.layout.root), "FUMEHOOD_RUNTIME": "qemu"}
    command = [sys.executable, "-m", "appliance.processes.launcher"]
    done = subprocess.run(command, env=os.environ | usual | variables, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and said in done.stderr and done.stderr.count("\n") == 1
    assert launcher.status()
