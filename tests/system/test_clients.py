"""Real clients on the real image, with no flags, against real servers behind the gateway."""

import json
import socket
import subprocess
import threading
from types import SimpleNamespace

import pytest

from tests.machines.launchers import eventually
from tests.system.appliance import Appliance
from tests.upstreams import Authority, Upstream, repositories
from tests.upstreams.clients import packed_clients

pytestmark = pytest.mark.slow

SECRETS = {"llm-key": "sk-live-93b1f07c", "git-token": "git-5d2e88a1", "mirror-login": "mirror-07c4be62"}


def model_server(first_read):
    def handler(call):
        if call.headers["Authorization"] != f"Bearer {SECRETS['llm-key']}":
            return call.reply("who are you?", 401)
        if call.path == "/v1/first-read":
            first_read.set()
        if call.path != "/v1/chat/completions":
            return call.reply("welcome")
        call.start(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for text in ("one", SECRETS["llm-key"]):
            call.chunk(f"data: {json.dumps({'choices': [{'index': 0, 'delta': {'content': text}}]})}\n\n".encode())
            if not first_read.wait(120):
                raise EOFError
        call.chunk(b"data: [DONE]\n\n")
        call.chunk(b"")

    return handler


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    """The port of a Redis server. Debian's redis-tools has the server's binary, which goes by the name it is run as."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    folder = tmp_path_factory.mktemp("redis")
    with subprocess.Popen(command, executable="redis-check-rdb", cwd=folder, stdout=subprocess.DEVNULL) as server:
        try:
            eventually(
                lambda: b"PONG" in subprocess.run(["redis-cli", "-p", str(port), "ping"], capture_output=True).stdout
            )
            yield port
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def site(tmp_path_factory, database, real_vms):
    """An appliance of its own, since mirrors are for a whole site, with one sandbox."""
    scratch, ca, files = tmp_path_factory.mktemp("clients"), Authority(), {}
    subprocess.run(["git", "init", "--quiet", "--bare", "-b", "main", scratch / "team/app.git"], check=True)
    commit = (
        b"commit refs/heads/main\ncommitter T <t@example.org> 0 +0000\ndata 0\nM 644 inline README\ndata 6\nhello\n"
    )
    subprocess.run(["git", "-C", scratch / "team/app.git", "fast-import", "--quiet"], input=commit, check=True)
    packages = repositories.behind_login("agents", SECRETS["mirror-login"], repositories.static(files))
    git_login = repositories.behind_login("oauth2", SECRETS["git-token"], repositories.git_backend(scratch))
    with (
        Upstream(ca.context("llm.corp.example"), model_server(threading.Event())) as llm,
        Upstream(ca.context("git.corp.example"), git_login) as git,
        Upstream(ca.context("mirror.corp.example"), packages) as mirror,
        Upstream(None, packages) as plain_mirror,
        Appliance(real_vms=real_vms) as appliance,
    ):
        llm_url, git_url = f"https://llm.corp.example:{llm.port}/v1", f"https://git.corp.example:{git.port}/team"
        secure, plain = f"https://mirror.corp.example:{mirror.port}", f"http://mirror.corp.example:{plain_mirror.port}"
        archive, signer = repositories.debian_archive("/debian", "greeter", scratch)
        files |= archive | repositories.python_index("/python", "greeter")
        files |= repositories.node_registry("/node", "@corp/greeter", secure, "/tarballs/greeter.tgz")
        mirrors = {
            "pip": {"url": f"{secure}/python/simple/"},
            "npm": {"url": f"{secure}/node/", "allow": [f"GET {secure}/tarballs/"]},
            "apt": {"url": f"{plain}/debian/", "signed_by": signer},
        }
        profile = {
            "include": ["registries"],
            "allow": [llm_url, f"GIT-FETCH {git_url}", f"tcp://db.corp.example:{database}"],
            "env": {"OPENAI_BASE_URL": llm_url, "TEAM": git_url},
        }
        appliance.apply(
            {
                "hosts": {f"{name}.corp.example": "127.0.0.1" for name in ("llm", "git", "mirror", "db")},
                "trusted_cas": {"corp": ca.pem},
                "mirrors": {kind: {**entry, "secret": "mirror-login"} for kind, entry in mirrors.items()},
                "profiles": {"coding": profile},
                "secrets": {
                    "llm-key": {"env": "OPENAI_API_KEY", "send_to": [llm_url]},
                    "git-token": {"auth": "basic:oauth2", "send_to": [git_url]},
                    "mirror-login": {"auth": "basic:agents", "send_to": [secure, plain]},
                },
            }
        )
        for name, value in SECRETS.items():
            appliance.set_secret(name, value)
        agent = appliance.agent("coder")
        sandbox = agent.sandbox(profile="coding", secrets=["llm-key", "git-token"], timeout=3600)

        def run(command, succeeds=True, **fields):
            result = agent.execute(sandbox, command, timeout=500, **fields)
            assert (result["exit_code"] == 0) == succeeds, result
            return result["stdout"] if succeeds else result["stderr"]

        yield SimpleNamespace(
            appliance=appliance, agent=agent, sandbox=sandbox, run=run, profile=profile, folder=scratch
        )
        recorded = json.dumps(appliance.admin.events()) + appliance.log
        assert not [name for name, value in SECRETS.items() if value in recorded]


@pytest.fixture(scope="module")
def python(site):
    """Runs a script in the guest, with the clients that the image lacks."""
    upload = {"params": {"path": "/home/user/clients", "tar": "true"}, "content": packed_clients().read_bytes()}
    site.agent.http.put(
        f"{site.appliance.url}/api/v1/sandboxes/{site.sandbox}/files/", timeout=500, **upload
    ).raise_for_status()
    return lambda script: site.run(["python3", "-c", script], env={"PYTHONPATH": "/home/user/clients"})


@pytest.mark.vm
def test_curl(site):
    assert site.run('curl -sS "$OPENAI_BASE_URL/models"') == "welcome"
    assert "Fumehood denied this request to https://elsewhere.example" in site.run("curl -sS https://elsewhere.example")


def test_nodes_fetch(site):
    script = "fetch(process.env.OPENAI_BASE_URL + '/models').then(reply => reply.text()).then(console.log)"

    assert site.run(["node", "-e", script]) == "welcome\n"


@pytest.mark.vm
def test_git_clones_under_git_fetch_and_pushes_only_under_git_push(site):
    assert site.run('git clone -q "$TEAM/app.git" && cat app/README') == "hello\n"
    # More than git's buffer, so that it sends a chunked request.
    site.run("cd app && head -c 1200000 /dev/urandom >big && git add big")
    site.run("git -C app -c user.name=T -c user.email=t@example.org commit -qm Big")

    refusal = site.run("git -C app push -q", succeeds=False)
    assert "403" in refusal and "Fumehood denied" in refusal

    push = f"GIT-PUSH {site.profile['env']['TEAM']}/app.git"
    site.appliance.apply({"profiles": {"coding": {**site.profile, "allow": [*site.profile["allow"], push]}}})
    site.run("for try in 1 2 3; do git -C app push -q && exit; sleep 1; done; exit 1")
    assert subprocess.check_output(["git", "-C", site.folder / "team/app.git", "log", "-1", "--format=%s"]) == b"Big\n"


def test_pip_installs_from_a_mirror_with_a_login(site):
    assert site.run("pip install greeter >&2 && python3 -m greeter") == "hello from greeter\n"


def test_npm_installs_from_a_mirror_with_a_login(site):
    command = """mkdir web && cd web && npm install @corp/greeter >&2 && node -e 'require("@corp/greeter")'"""

    assert site.run(command) == "hello from @corp/greeter\n"


def test_apt_installs_from_a_mirror_with_a_login(site):
    command = "sudo apt-get update >&2 && sudo apt-get install greeter >&2 && cat /usr/share/greeter"

    assert site.run(command) == "hello from greeter\n"


def test_uv_installs_despite_its_own_trust_store(site, python):
    command = "mkdir uv && cd uv && PATH=~/clients/bin:$PATH && uv venv >&2 && uv pip install greeter >&2"

    assert site.run(f"{command} && .venv/bin/python -m greeter") == "hello from greeter\n"


def test_urllib_requests_and_httpx(python):
    script = """
import os, urllib.request, httpx, requests
url = os.environ["OPENAI_BASE_URL"] + "/models"
print(urllib.request.urlopen(url).read().decode(), requests.get(url).text, httpx.get(url, timeout=60).text)
"""
    assert python(script) == "welcome welcome welcome\n"


def test_the_openai_package_streams_a_reply_as_it_comes(site, python):
    script = """
import openai
client = openai.OpenAI()
for part in client.chat.completions.create(model="any", messages=[], stream=True):
    print(part.choices[0].delta.content)
    client.get("/first-read", cast_to=str)
"""
    assert python(script).split() == ["one", "*" * len(SECRETS["llm-key"])]
    [event] = [e for e in site.appliance.admin.events(secret="llm-key") if e["path"] == "/v1/chat/completions"]
    assert (event["verdict"], event["severity"]) == ("allowed", "info")


def test_a_database_client_through_a_tunnel(python, database):
    assert python(f"import redis; print(redis.Redis('db.corp.example', {database}).incr('visits', 7))") == "7\n"
    assert subprocess.check_output(["redis-cli", "-p", str(database), "get", "visits"]) == b"7\n"
