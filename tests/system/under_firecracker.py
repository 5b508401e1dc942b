"""The whole appliance on jailed Firecracker, each process as its own user. test_firecracker.py runs this file."""

import os
import pwd
import subprocess
import time
from pathlib import Path

import pyrage
import pytest

from appliance.machines import cgroups
from appliance.machines.templates import build_template
from tests.kvmhost.root import USERS
from tests.machines.launchers import RunningLauncher, eventually, new_id
from tests.system.appliance import Appliance
from tests.system.example import run_example
from tests.system.service import Service
from tests.system.test_ports import ROLE, get, serving

# Reads a line, and prints how many it has read: its state is in the guest's memory and nowhere else.
COUNTER = "mkfifo in out; (n=0; while read <in; do n=$((n+1)); echo $n >out; done) >/dev/null 2>&1"
TICK = "echo >in; read n <out; echo $n"


@pytest.fixture(scope="module")
def appliance():
    appliance = Appliance(USERS=USERS, RUNTIME="firecracker")
    # Else the first task would boot cold beside the template's own boot, which takes an emulated host twice as long.
    with RunningLauncher(appliance.layout.root, "firecracker") as launcher:
        build_template(launcher, new_id(), launcher.shape)
    with appliance:
        yield appliance


def uid_of(part):
    return pwd.getpwnam(f"{USERS}-{part}").pw_uid


def attempt(part, code, *arguments):
    """The last line that Python prints when it runs `code` as one of the appliance's users."""
    account = pwd.getpwnam(f"{USERS}-{part}")
    identity = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
    done = subprocess.run(["python", "-c", code, *arguments], **identity, capture_output=True, text=True)
    return (done.stdout + done.stderr).splitlines()[-1]


def test_the_example_runs(appliance):
    run_example(appliance)
    assert {task["runtime"] for task in appliance.admin.pages("tasks/")} == {"firecracker"}


def test_only_the_launcher_is_root_and_the_others_keep_to_their_own(appliance):
    parts = ("web", "worker", "gateway", "ingress")
    owners = {part: os.stat(f"/proc/{appliance.pids(part)[0]}").st_uid for part in parts}
    assert owners == {part: uid_of(part) for part in owners}
    assert os.stat(f"/proc/{appliance.pids('launcher')[0]}").st_uid == 0

    layout = appliance.layout
    for part, folder in (("web", layout.keys), ("web", layout.vms), ("worker", layout.snapshots)):
        assert attempt(part, "import os, sys; os.listdir(sys.argv[1])", folder).startswith("PermissionError")
    ask = "import sys; from appliance.machines.client import Launcher; Launcher(sys.argv[1]).%s('0' * 20)"
    assert "may not ask the launcher for egress" in attempt("web", ask % "egress", layout.launcher_socket)
    assert "may not ask the launcher for agent" in attempt("gateway", ask % "agent", layout.launcher_socket)


def test_root_takes_a_backup_across_the_users_folders(appliance, tmp_path):
    recipient = pyrage.x25519.Identity.generate().to_public()
    done = appliance.cli("backup", tmp_path / "backup", "--recipient", recipient)
    assert (done.returncode, done.stderr) == (0, b"")
    assert (tmp_path / "backup").stat().st_uid == 0
    assert [event["kind"] for event in appliance.admin.events(kind="backup")] == ["backup.started"]


def test_a_sandbox_pauses_resumes_and_forks(appliance):
    with Service(appliance, "llm") as service:
        agent = service.agent
        parent = agent.sandbox()
        agent.execute(parent, COUNTER, background=True)
        assert agent.execute(parent, f"until [ -p out ]; do sleep 0.1; done; {TICK}")["stdout"] == "1\n"

        assert agent.post(f"sandboxes/{parent}/pause/")["state"] == "paused"
        eventually(lambda: not appliance.launcher.machines())
        before = time.time()
        assert agent.post(f"sandboxes/{parent}/resume/")["state"] == "running"
        count, clock = agent.execute(parent, f"{TICK}; echo $EPOCHSECONDS")["stdout"].split()
        assert count == "2" and before - 1 <= int(clock) <= time.time() + 1

        (child,) = (copy["id"] for copy in agent.post(f"sandboxes/{parent}/fork/", {"count": 1})["results"])
        script = f"{TICK}; echo $HOSTNAME $SRANDOM$SRANDOM"
        theirs, ours = (agent.execute(id, script)["stdout"].split() for id in (child, parent))
        assert [one == other for one, other in zip(theirs, ours, strict=True)] == [True, False, False]
        assert ours[0] == "3"
        assert agent.execute(child, f"curl -s {service.url}/fork")["stdout"] == "welcome\n"
        assert [len(agent.events(sandbox=id, kind="egress.request")) for id in (parent, child)] == [0, 1]


def test_a_port_is_served_to_the_traffic_token_alone(appliance):
    app = serving(appliance.agent("visited", **ROLE))
    assert [get(app.url, headers).status_code for headers in (app.token, {})] == [200, 403]


def test_stopping_the_appliance_leaves_no_vm(appliance):
    vm_ids = [machine.id for machine in appliance.launcher.machines()]
    pids = [pid for vm_id in vm_ids for pid in cgroups.members(vm_id)]
    assert len(pids) == len(vm_ids) > 0
    appliance.stop()
    assert os.listdir(appliance.layout.vms) == []
    assert not any((cgroups.ROOT / cgroups.PARENT / vm_id).exists() for vm_id in vm_ids)
    eventually(lambda: not any(Path(f"/proc/{pid}").exists() for pid in pids))
