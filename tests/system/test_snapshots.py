"""Named snapshots and `auto_resume`, on real VMs, by the CLI and the SDK."""

import pytest
from e2b import Sandbox

from appliance.errors import Forbidden, Invalid
from tests.system import sdk

pytestmark = [pytest.mark.vm, pytest.mark.slow]

SH = ["/bin/sh", "-c"]
IDENTITY = "cat /etc/machine-id /proc/sys/kernel/hostname; od -N8 -An /dev/urandom"


def test_work_from_a_snapshot_has_its_processes_an_identity_of_its_own_and_its_callers_rights(appliance, service):
    agent, ask = service.agent, f'curl -sS -H "Authorization: Bearer $API_KEY" {service.url}'
    source = agent.sandbox()
    agent.execute(source, "echo installed > file; sleep 9999 >/dev/null 2>&1 &")
    assert appliance.cli("snapshot", "create", source, "deps", token=agent.token).returncode == 0
    identity = agent.execute(source, IDENTITY)["stdout"].splitlines()
    agent.delete(f"sandboxes/{source}/")

    done = appliance.cli(
        "run", "--snapshot", "deps", "--", "sh", "-c", f"cat file; pgrep -c sleep; {ask}; {IDENTITY}", token=agent.token
    )
    lines = done.stdout.decode().splitlines()
    assert lines[:3] == ["installed", "1", "welcome"] and len({*lines[3:], *identity}) == 6
    assert "Fumehood denied" in agent.run(ask, snapshot="deps", profile="none", secrets=[]).stdout
    with pytest.raises(Invalid, match="no snapshot"):
        appliance.agent("snapshot-stranger").submit("true", snapshot=agent.get("snapshots/deps/")["id"])
    appliance.admin.patch(f"roles/{service.name}/", {"limits": {"memory_mib": 256}})
    with pytest.raises(Forbidden, match="memory_mib"):
        agent.submit("true", snapshot="deps")
    assert appliance.cli("snapshot", "remove", "deps", token=agent.token).returncode == 0


def test_the_sdk_saves_lists_starts_from_and_deletes_one_and_a_call_resumes(appliance):
    with sdk.as_agent(appliance.agent("snapshot-sdk")):
        with Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}) as source:
            source.files.write("file", "installed")
            source.pause()
            saved = source.create_snapshot(name="tools")
            assert source.files.read("file") == "installed" and source.get_info().state == "running"

        assert [one.snapshot_id for one in Sandbox.list_snapshots().next_items()] == [saved.snapshot_id]
        with Sandbox.create(saved.snapshot_id) as copy:
            assert copy.commands.run("cat file", shell=SH).stdout == "installed"
            sample = copy.get_metrics()[-1]
            assert 0 < sample.mem_used < sample.mem_total <= 512 << 20 and sample.cpu_count == 1
        assert [Sandbox.delete_snapshot(saved.snapshot_id) for _ in range(2)] == [True, False]
