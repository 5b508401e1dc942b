"""A jail's contents are the VM's to change, and a pid is anybody's to reuse."""

import os
import subprocess
import sys

import pytest

from appliance.errors import Unavailable
from appliance.layout import Layout
from appliance.machines.cell import EGRESS_SOCKET, Cell
from appliance.machines.processes import Process
from appliance.machines.vm import clear_away
from appliance.processes import launcher

VM_ID = "c" * 20


@pytest.fixture
def cell(tmp_path):
    cell = Cell(tmp_path / VM_ID, tmp_path / VM_ID / "root", os.geteuid())
    cell.create()
    yield cell
    cell.destroy()


@pytest.fixture
def sleeper():
    started = []

    def start(folder, *arguments):
        command = [sys.executable, "-c", "import signal; print(flush=True); signal.pause()", *arguments]
        started.append(subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE))
        with started[-1].stdout as output:
            output.readline()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_no_link_in_a_jail_is_followed(cell, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "file").write_text("the host's")
    with cell.listen("service", outside):
        (cell.jail / "vsock").symlink_to(outside / "service")
        with pytest.raises(PermissionError):
            cell.connect("vsock")
    (cell.jail / "scratch").symlink_to(outside / "file")
    os.mkfifo(cell.jail / "state")
    for name in ("scratch", "state"):
        with pytest.raises(PermissionError), cell.reading(name):
            pass

    cell.listener.close()
    (cell.jail / EGRESS_SOCKET).unlink()
    (cell.jail / EGRESS_SOCKET).symlink_to(outside / "file")
    cell.listen_for_egress()
    (cell.jail / "folder").symlink_to(outside)
    cell.destroy()
    assert not cell.folder.exists()
    assert (outside / "file").read_text() == "the host's"


def test_a_process_is_known_by_when_it_started_too(sleeper, tmp_path):
    child = sleeper(tmp_path)
    started = Process(child.pid).started
    assert Process.find(child.pid, started).pid == child.pid
    assert Process.find(child.pid, started + 1) is None
    child.kill()
    child.wait()
    assert Process.find(child.pid, started) is None


def test_clearing_away_spares_bystanders(cell, sleeper, tmp_path):
    stray, visitor, namesake = sleeper(cell.jail, VM_ID), sleeper(cell.jail), sleeper(tmp_path, VM_ID)
    clear_away(cell.folder)
    assert (stray.poll(), visitor.poll(), namesake.poll()) == (-9, None, None)


def test_what_cannot_be_cleared_away_keeps_no_other_vm_running(sleeper, tmp_path):
    layout = Layout(tmp_path / "data")
    layout.create()
    (layout.vms / ("a" * 20)).write_text("not a folder")
    (layout.vms / VM_ID).mkdir()
    stray = sleeper(layout.vms / VM_ID, VM_ID)
    with pytest.raises(Unavailable, match="a" * 20):
        launcher.stop_all(layout)
    assert stray.poll() == -9 and not (layout.vms / VM_ID).exists()
