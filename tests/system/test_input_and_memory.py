"""Input of any size reaches a command whole, links survive a round trip, and running out of memory is named."""

import hashlib
import os
import random

import pytest

from appliance.errors import Conflict, Forbidden

pytestmark = pytest.mark.slow

DATA = random.Random(1).randbytes(17 << 20)  # More than one piece, message or buffer anywhere on the way.
DIGEST = f"{hashlib.md5(DATA).hexdigest()}  -\n"
LATE_READER = "sleep 12; md5sum"  # Longer than any one wait on the way.


@pytest.fixture(scope="module")
def sandbox(service):
    id = service.agent.sandbox()
    yield id
    service.agent.delete(f"sandboxes/{id}/")


def test_run_sends_input_only_when_asked_and_says_so_otherwise(appliance):
    done = appliance.cli("run", "--stdin", "--", "md5sum", input=DATA)
    assert (done.returncode, done.stdout.decode(), done.stderr) == (0, DIGEST, b"")
    done = appliance.cli("run", "--stdin", "--", "head", "-c", "3", input=DATA)
    assert (done.returncode, done.stdout, done.stderr) == (0, DATA[:3], b"")
    done = appliance.cli("run", "--", "wc", "-l", input=b"a\nb\n")
    assert done.stdout == b"0\n" and b"was not sent to the command; --stdin" in done.stderr


def test_only_its_owner_sends_input_to_a_task_that_asked_for_it(appliance, service):
    agent = service.agent
    id = agent.submit(["wc", "-l"], stdin=True)
    with pytest.raises(Forbidden, match="only its owner"):
        appliance.admin.request("POST", f"tasks/{id}/stdin/", content=b"not mine\n")
    agent.request("POST", f"tasks/{id}/stdin/", content=b"a\nb\n", params={"close": "true"})
    assert agent.result(id).stdout == "2\n"
    with pytest.raises(Conflict, match="has ended"):
        agent.request("POST", f"tasks/{id}/stdin/", content=b"late")


@pytest.mark.vm
def test_a_command_that_reads_late_gets_all_its_input_by_the_api_and_the_cli(appliance, service, sandbox):
    agent = service.agent
    command = agent.execute(sandbox, LATE_READER, background=True, stdin=True)["id"]
    route = f"sandboxes/{sandbox}/commands/{command}/"
    first = agent.call("POST", f"{route}stdin/", content=DATA[: 1 << 20], params={"wait": 0, "close": "true"})
    assert 0 < first["taken"] < 1 << 20 and not first["closed"]
    agent.request("POST", f"{route}stdin/", content=DATA[first["taken"] :], params={"close": "true"})
    assert agent.get(route)["stdout"] == DIGEST

    done = appliance.cli("sandbox", "exec", "--stdin", sandbox, "--", "md5sum", input=DATA, token=agent.token)
    assert (done.stdout.decode(), done.stderr) == (DIGEST, b"")


@pytest.mark.vm
def test_running_out_of_memory_is_named_with_the_size(appliance, service, sandbox):
    for way in (["run"], ["sandbox", "exec", sandbox]):
        done = appliance.cli(*way, "--", "tail", "/dev/zero", token=service.agent.token)
        assert done.returncode == 137 and b"memory ran out" in done.stderr and b"512 MiB" in done.stderr, done
    assert service.agent.events(kind="command.ended", sandbox=sandbox)[-1]["detail"]["out_of_memory"] is True


def test_a_folder_with_links_comes_back_as_it_went_in(appliance, tmp_path):
    links = {"file": "sub/run.sh", "folder": "sub", "broken": "gone"}
    (tmp_path / "src/sub").mkdir(parents=True)
    (tmp_path / "src/sub/run.sh").touch(0o755)
    for name, target in (links | {"outside": "/etc/debian_version", "system": "/etc"}).items():
        (tmp_path / "src" / name).symlink_to(target)

    done = appliance.cli("run", "--copy", "src", "--artifact", "src", "--artifact-dir", "back", "true", cwd=tmp_path)

    back = tmp_path / "back/src"
    assert {path.name: os.readlink(path) for path in back.iterdir() if path.is_symlink()} == links, done
    assert os.access(back / "file", os.X_OK) and (back / "outside").read_text().startswith("13")
    assert b"saved as a copy" in done.stderr and b"src/system is a link to /etc, and was left out" in done.stderr
