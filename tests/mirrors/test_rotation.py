"""A program that writes a file keeps a secret current, with a token that can do nothing else."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.conda_forge import installed
from tests.machines.launchers import eventually
from tests.upstreams import Upstream

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "vault-agent.hcl"
FIRST, SECOND, THIRD = "sk-first-41c7e0b9", "sk-second-8d2a6f13", "sk-third-c05b97e4"


@pytest.fixture
def rotation(appliance):
    """The rotator's token, and a function that gives the value with which one running sandbox's request arrives."""
    with Upstream() as upstream:
        url = f"http://rotated.corp.example:{upstream.port}"
        appliance.apply(
            {
                "hosts": {"rotated.corp.example": "127.0.0.1"},
                "profiles": {"rotated": {"allow": [url]}},
                "secrets": {"llm-key": {"send_to": [url]}},
            }
        )
        appliance.set_secret("llm-key", "sk-initial-7e3f25d8")
        user = appliance.agent("rotation-user")
        sandbox = user.sandbox(profile="rotated", secrets=["llm-key"])

        def arriving():
            assert user.execute(sandbox, f"curl -sS {url}")["stdout"] == "ok"
            return upstream.requests[-1].headers["Authorization"].removeprefix("Bearer ")

        rotator = appliance.agent("rotator", permissions=["secrets.manage:llm-key"], profiles=[], secrets=[])
        yield rotator, arriving
        user.delete(f"sandboxes/{sandbox}/")


def test_a_files_content_reaches_running_work_and_an_empty_file_destroys_nothing(appliance, rotation):
    rotator, arriving = rotation
    done = appliance.cli("secret", "set", "llm-key", token=rotator.token, input=f"{FIRST}\n".encode())
    assert done.returncode == 0, done
    eventually(lambda: arriving() == FIRST)

    assert appliance.cli("secret", "set", "llm-key", token=rotator.token, input=b"").returncode != 0
    assert arriving() == FIRST


@contextmanager
def running(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield
        finally:
            process.terminate()


@pytest.mark.extended
@pytest.mark.timeout(900)
def test_vault_agent_with_the_example(appliance, rotation, tmp_path):
    (rotator, arriving), vault = rotation, installed("vault=2") / "bin/vault"
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    (tmp_path / "token").write_text("test-root")
    (tmp_path / "agent.hcl").write_text(
        EXAMPLE.read_text().replace("/run/vault-agent", str(tmp_path)).replace('"1m"', '"1s"')
        + f'vault {{ address = "http://{address}" }}\n'
        + f'auto_auth {{\n method "token_file" {{\n config = {{ token_file_path = "{tmp_path}/token" }}\n }}\n}}\n'
    )
    env = appliance.env | {"HOME": str(tmp_path), "FUMEHOOD_URL": appliance.url, "FUMEHOOD_TOKEN": rotator.token}
    env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

    def store(value):
        request = {"json": {"data": {"value": value}}, "headers": {"X-Vault-Token": "test-root"}, "trust_env": False}
        try:
            return httpx.post(f"http://{address}/v1/secret/data/llm-key", **request).is_success
        except httpx.TransportError:
            return False

    server = ["-dev", "-dev-no-store-token", "-dev-root-token-id=test-root", f"-dev-listen-address={address}"]
    with running(vault, "server", *server, env={"HOME": str(tmp_path)}, stdout=subprocess.DEVNULL):
        eventually(lambda: store(FIRST), 120)
        with running(vault, "agent", f"-config={tmp_path}/agent.hcl", env=env):
            eventually(lambda: arriving() == FIRST, 120)
            assert store(SECOND)
            eventually(lambda: arriving() == SECOND, 120)

            # A value that was refused is sent again, although it does not change in Vault any more.
            appliance.admin.patch("roles/rotator/", {"permissions": []})
            assert store(THIRD)
            eventually(lambda: appliance.admin.events(kind="access.refused", agent="rotator"), 120)
            assert arriving() == SECOND
            appliance.admin.patch("roles/rotator/", {"permissions": ["secrets.manage:llm-key"]})
            eventually(lambda: arriving() == THIRD, 120)
