"""A host that a release's own bundle installed is upgraded to today's. Each test needs those before it."""

import json

import pytest

from appliance import __version__
from tests.compat.releases import RECORDS
from tests.install import example
from tests.install.hosts import Container, eventually

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]

DOMAIN = "sandboxes.corp.example"
VISIT = f"""
import socket, ssl, sys, urllib.request
resolve = socket.getaddrinfo
socket.getaddrinfo = lambda name, *rest: resolve("127.0.0.1", *rest)
trust = ssl.create_default_context(cafile="/etc/fumehood/tls/self-signed-sandboxes-{DOMAIN}.crt")
browser = urllib.request.build_opener(urllib.request.HTTPSHandler(context=trust), urllib.request.HTTPCookieProcessor())
try:
    reply = browser.open(sys.argv[1])
except urllib.error.HTTPError as refusal:
    reply = refusal
print(reply.status, reply.read().decode())
"""


@pytest.fixture(scope="module")
def host(host_folder, bundles):
    released = json.loads((RECORDS[-1] / "interfaces.json").read_text())
    bundles.build("released", "--runtime", "qemu", commit=released["commit"])
    bundles.build("qemu", "--runtime", "qemu")
    host = Container(host_folder, bundles.folder)
    yield host
    host.close()


def test_its_data_and_a_paused_sandbox_outlive_the_upgrade(host):
    host.unpack("released", "old")
    host.run("old/install.sh")
    assert host.run("fumehood --version").split() == ["fumehood", RECORDS[-1].name]
    example.configure(host)
    example.run(host)
    sandbox = host.post("sandboxes/", {"timeout": 3600})["id"]
    host.run(f"fumehood sandbox exec {sandbox} -- sh -c 'echo in memory > /dev/shm/note'")
    host.run(f"fumehood sandbox pause {sandbox}")

    host.unpack("qemu", "new")
    host.run(f"new/install.sh --sandbox-domain {DOMAIN}")
    assert host.run("fumehood --version").split() == ["fumehood", __version__]
    example.run(host)
    host.run(f"fumehood sandbox resume {sandbox}")
    assert host.run(f"fumehood sandbox exec {sandbox} -- cat /dev/shm/note") == "in memory\n"
    host.run("fumehood audit verify")


def test_a_link_passes_nginx_and_the_hardened_ingress(host):
    sandbox = host.post("sandboxes/", {})["id"]
    serve = "echo from the guest > index.html; python3 -m http.server 8000"
    host.run(f"fumehood sandbox exec {sandbox} --background -- sh -c '{serve}'")
    link = host.post(f"sandboxes/{sandbox}/ports/8000/links/", {})["url"]
    host.write({"visit.py": VISIT})
    listens = f"fumehood sandbox exec {sandbox} -- curl --silent http://127.0.0.1:8000/"
    eventually(lambda: host.attempt(listens).code == 0, 60, "the guest's server")
    assert "200 from the guest" in host.run(f"python3 visit.py '{link}'")
    assert "403 Fumehood: no port is public" in host.run(f"python3 visit.py https://8000-{sandbox}.{DOMAIN}/")


def test_the_bundle_has_the_code_interpreter(host):
    sandbox = host.post("sandboxes/", {"image": "code-interpreter"})["id"]
    run = host.post(f"sandboxes/{sandbox}/code/", {"code": "import numpy; int(numpy.arange(5).sum())"})
    assert [result["text"] for result in run["results"]] == ["10"], run


def test_the_processes_work_together_as_their_own_users(host):
    assert "200" in host.run("fumehood secret test llm-key")

    host.run("mkdir app; echo copied > app/note")
    host.write({"app/Dockerfile": "FROM base\nCOPY note /note\nRUN echo built >> /note\n"})
    host.run("fumehood image build app --file app/Dockerfile")
    sandbox = host.post("sandboxes/", {"image": "app"})["id"]
    host.run(f"fumehood snapshot create {sandbox} warm")
    assert host.run("fumehood run --snapshot warm -- cat /note") == "copied\nbuilt\n"

    host.run(f"fumehood sandbox exec {sandbox} --background -- python3 -m http.server 8000 --directory /")
    host.run(f"systemd-run fumehood sandbox forward {sandbox} 8000")
    fetch = "import urllib.request; print(urllib.request.urlopen('http://127.0.0.1:8000/note').read())"
    eventually(lambda: "built" in host.attempt(f'python3 -c "{fetch}"').output, 60, "the forwarded port")
    host.run("fumehood doctor")
