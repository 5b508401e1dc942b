"""Long-lived sandboxes through the REST API and the command line."""

import contextlib
import os
import pty
import re
import subprocess
import time

import httpx
import pytest

from appliance.errors import Conflict, Forbidden, NotFound
from tests.machines.launchers import eventually
from tests.system.appliance import Appliance

pytestmark = pytest.mark.slow

COUNTER = "n=0; while read line; do n=$((n + 1)); echo $n > count; done"


@pytest.fixture
def agent(service):
    yield service.agent
    for sandbox in service.agent.pages("sandboxes/"):
        service.agent.delete(f"sandboxes/{sandbox['id']}/")


def tick(agent, sandbox, command):
    """Step the counter, which lives only in a process's memory, and return it."""
    agent.execute(sandbox, "rm -f count")
    agent.request("POST", f"sandboxes/{sandbox}/commands/{command}/stdin/", content=b"\n")
    return int(eventually(lambda: agent.execute(sandbox, "cat count")["stdout"]))


def test_commands_share_a_workspace_and_are_events(agent):
    id = agent.sandbox()
    route = f"sandboxes/{id}/"
    agent.request("PUT", f"{route}files/", params={"path": "a/run.sh", "mode": "755"}, content=b"#!/bin/sh\nid -un\n")
    assert agent.execute(id, ["a/run.sh"])["stdout"] == "user\n"
    assert agent.execute(id, "./run.sh > who; exit 4", user="root", workdir="/home/user/a")["exit_code"] == 4
    agent.post(f"{route}files/move/", {"path": "a/who", "to": "who"})
    assert agent.request("GET", f"{route}files/", params={"path": "who"}).text == "root\n"
    assert [entry["name"] for entry in agent.pages(f"{route}folders/", path="a")] == ["run.sh"]
    agent.delete(f"{route}files/", path="a")
    with pytest.raises(NotFound):
        agent.get(f"{route}files/stat/", path="a")
    assert agent.delete(route)["state"] == "destroyed"
    with pytest.raises(Conflict, match="is destroyed"):
        agent.execute(id, "true")
    assert [event["kind"] for event in agent.events(sandbox=id)] == [
        *("sandbox.created", "sandbox.started", "file.written", *["command.started", "command.ended"] * 2),
        *("file.moved", "file.read", "file.removed", "sandbox.destroyed", "sandbox.ended"),
    ]


@pytest.mark.vm
def test_background_commands_take_input_and_signals(agent):
    id = agent.sandbox()
    commands = f"sandboxes/{id}/commands/"
    upper = agent.execute(id, "tr a-z A-Z", background=True, stdin=True)["id"]
    sleeper = agent.execute(id, ["sleep", "300"], background=True)["id"]
    assert {one["id"] for one in agent.pages(commands) if one["exit_code"] is None} == {upper, sleeper}
    agent.request("POST", f"{commands}{upper}/stdin/", content=b"quiet", params={"close": "true"})
    assert agent.get(f"{commands}{upper}/")["stdout"] == "QUIET"
    assert agent.post(f"{commands}{sleeper}/signal/", {"signal": "SIGTERM"}) == {"running": True}
    assert agent.get(f"{commands}{sleeper}/")["exit_code"] == 143
    assert agent.execute(id, "sleep 300", timeout=1)["timed_out"]


def test_only_the_owner_works_in_a_sandbox(appliance, agent):
    id = agent.sandbox()
    with pytest.raises(NotFound):
        appliance.agent("outsider").execute(id, "true")
    with pytest.raises(Forbidden, match="only its owner"):
        appliance.admin.execute(id, "true")
    assert appliance.admin.delete(f"sandboxes/{id}/")["state"] == "destroyed"


def test_the_deadline_moves_and_ends_it(agent):
    id = agent.sandbox(timeout=100)
    before = agent.get(f"sandboxes/{id}/")["deadline"]
    assert agent.post(f"sandboxes/{id}/extend/", {"timeout": 1000})["deadline"] > before
    agent.post(f"sandboxes/{id}/extend/", {"timeout": 1})
    eventually(lambda: agent.get(f"sandboxes/{id}/")["state"] == "timed_out")


@pytest.mark.vm
def test_a_paused_sandbox_holds_no_vm_and_survives_a_restart(appliance, agent, service):
    id = agent.sandbox()
    counter = agent.execute(id, COUNTER, background=True, stdin=True)["id"]
    assert tick(agent, id, counter) == 1
    paused = agent.post(f"sandboxes/{id}/pause/")
    assert paused["state"] == "paused"
    assert paused["snapshot_mib"] > 0
    eventually(lambda: not appliance.used_vms())

    appliance.stop()
    appliance.start()
    before = time.time()
    assert agent.post(f"sandboxes/{id}/resume/")["state"] == "running"
    assert before - 1 <= float(agent.execute(id, "date +%s.%N")["stdout"]) <= time.time() + 1
    assert tick(agent, id, counter) == 2
    assert agent.execute(id, f"curl -s {service.url}/resumed")["stdout"] == "welcome\n"
    eventually(lambda: not appliance.launcher.snapshots())


@pytest.mark.vm
def test_forks_are_independent_copies(agent, service):
    parent = agent.sandbox()
    counter = agent.execute(parent, COUNTER, background=True, stdin=True)["id"]
    assert tick(agent, parent, counter) == 1
    first, second = (copy["id"] for copy in agent.post(f"sandboxes/{parent}/fork/", {"count": 2})["results"])
    assert [tick(agent, id, counter) for id in (first, first, second, parent)] == [2, 3, 2, 2]

    identity = "hostname; cat /etc/machine-id; head -c16 /dev/urandom | base64"
    assert len({line for id in (parent, first, second) for line in agent.execute(id, identity)["stdout"].split()}) == 9
    assert agent.execute(first, f"curl -s {service.url}/fork")["stdout"] == "welcome\n"
    assert [len(agent.events(sandbox=id, kind="egress.request")) for id in (parent, first, second)] == [0, 1, 0]


@pytest.fixture
def narrow():
    """Its limit gives one account a hundred streams."""
    with Appliance(real_vms=False, STREAMS=134) as appliance:
        yield appliance


def test_a_hundred_streams_are_served_and_those_past_the_limit_are_refused(narrow):
    appliance, agent = narrow, narrow.agent("streaming")
    id = agent.sandbox()
    command = agent.execute(id, "echo open; cat", background=True, stdin=True)["id"]
    route = f"sandboxes/{id}/commands/{command}/"
    many = httpx.Client(base_url=agent.http.base_url, headers=agent.http.headers, timeout=120, limits=httpx.Limits())
    with many, contextlib.ExitStack() as held:
        replies = [held.enter_context(many.stream("GET", f"{route}stream/")) for _ in range(101)]
        assert [reply.status_code for reply in replies] == [200] * 100 + [429]
        assert "limit of 100 open streams" in replies.pop().read().decode()
        assert httpx.get(appliance.url, follow_redirects=True).status_code == 200
        replies.pop().close()
        eventually(lambda: agent.http.post(f"{route}signal/", json={"signal": "SIGKILL"}).is_success)
        for reply in replies:
            text = reply.read().decode()
            assert "b3Blbgo=" in text
            assert '"exit_code": 137' in text


def test_the_command_line(appliance, agent):
    def cli(*arguments, **options):
        return appliance.cli("sandbox", *arguments, token=agent.token, **options)

    id = cli("create").stdout.decode().strip()
    assert id in cli("list").stdout.decode()
    cli("write", id, "in.bin", input=b"\0\xff")
    done = cli("exec", id, "-i", "--", "sh", "-c", "cat in.bin - | tee out.bin; exit 6", input=b"!")
    assert (done.returncode, done.stdout) == (6, b"\0\xff!")
    assert cli("read", id, "out.bin").stdout == b"\0\xff!"

    server = cli("exec", id, "--background", "--", "sh", "-c", "echo up; exec sleep 300").stdout.decode().strip()
    eventually(lambda: agent.get(f"sandboxes/{id}/commands/{server}/", wait=1)["stdout"])
    assert re.search(rf"{server} +user +running +sh -c 'echo up", cli("commands", id).stdout.decode())
    assert cli("signal", id, server, "hup").returncode == 0
    done = cli("follow", id, server)
    assert (done.returncode, done.stdout) == (129, b"up\n")
    assert b"has already ended" in cli("signal", id, server).stderr
    assert cli("destroy", id).returncode == 0
    assert b"is destroyed" in cli("ls", id).stderr


def test_shell_gives_a_terminal_and_cleans_up(appliance, agent):
    ours, theirs = pty.openpty()
    env = appliance.env | {"FUMEHOOD_TOKEN": agent.token}
    shell = subprocess.Popen([*appliance.command, "shell"], env=env, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    os.write(ours, b"test -t 0 && echo terminal-$((6 * 7)); exit 9\n")
    seen = b""
    with contextlib.suppress(OSError):
        while data := os.read(ours, 4096):
            seen += data
    os.close(ours)
    assert (shell.wait(60), b"terminal-42" in seen) == (9, True), seen
    assert {one["state"] for one in agent.pages("sandboxes/", limit=1000)} <= {"destroyed", "timed_out"}
