"""Nothing reaches a guest's port but an authenticated, recorded call (P15)."""

import contextlib
import json
import re
import socket
import subprocess
import time
from types import SimpleNamespace

import httpx
import pytest
from e2b import Sandbox

from appliance.cli.forwarding import CookieMask
from appliance.errors import Forbidden, Invalid, NotFound
from tests.machines.launchers import eventually
from tests.system import sdk
from tests.system.appliance import Api, Appliance

pytestmark = pytest.mark.slow

ROLE = {"permissions": ["sandboxes.create", "ports.open"]}
SERVER = """
import http.server, json, time
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        print(self.path, file=open("/tmp/seen", "a"))
        self.send_response(200)
        for cookie in ("own=1; Domain=sandbox.localhost", "fumehood_link=planted"):
            self.send_header("Set-Cookie", cookie)
        self.send_header("Clear-Site-Data", '"*"')
        self.end_headers()
        self.wfile.write(json.dumps(dict(self.headers)).encode())
        while self.path in ("/flood", "/drip"):
            self.wfile.write(b" " * (1 << 16 if self.path == "/flood" else 1))
            time.sleep(0 if self.path == "/flood" else 0.05)
http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
"""


def serving(agent, id=None):
    id = id or agent.sandbox(timeout=1800)
    agent.execute(id, ["python3", "-c", SERVER], background=True)
    agent.execute(id, "until curl -s localhost:8000/ready; do sleep 0.1; done")
    access = agent.post(f"sandboxes/{id}/ports/8000/access/")
    return SimpleNamespace(id=id, url=access["url"], token={"E2B-Traffic-Access-Token": access["traffic_token"]})


@pytest.fixture(scope="module")
def site():
    with Appliance(real_vms=False, INGRESS_STALL_SECONDS=1, INGRESS_VISITS=4) as appliance:
        appliance.owner = appliance.agent("owner", **ROLE)
        appliance.app = serving(appliance.owner)
        yield appliance


@contextlib.contextmanager
def opened(url, headers=()):
    """Asks on loopback for a name that need not resolve."""
    url = httpx.URL(url)
    with httpx.stream(
        "GET", url.copy_with(host="127.0.0.1"), headers={"Host": url.netloc.decode(), **dict(headers)}, timeout=60
    ) as reply:
        yield reply


def get(url, headers=()):
    with opened(url, headers) as reply:
        reply.read()
    return reply


def link(site, owner=None, **options):
    made = (owner or site.owner).post(f"sandboxes/{site.app.id}/ports/8000/links/", options)
    entered = get(made["url"])
    assert entered.status_code == 303 and "HttpOnly" in entered.headers["Set-Cookie"]
    return made["id"], {"Cookie": entered.headers["Set-Cookie"].partition(";")[0]}


def seen(site, path):
    return path in site.owner.execute(site.app.id, "cat /tmp/seen")["stdout"].split()


def test_a_visit_is_recorded_and_carries_no_credential_of_ours(site):
    reply = get(f"{site.app.url}/page?q=private", site.app.token | {"Cookie": "fumehood_session=abc; theirs=1"})

    assert {name.lower(): value for name, value in reply.json().items() if re.match("(?i)host|cookie|e2b", name)} == {
        "host": "localhost:8000",
        "cookie": "theirs=1",
    }
    assert reply.headers.get_list("Set-Cookie") == ["own=1"] and "Clear-Site-Data" not in reply.headers
    [event] = [one for one in site.admin.events(kind="port.request") if one["path"] == "/page"]
    assert (event["actor"], event["sandbox"], event["port"], event["query"]) == ("owner", site.app.id, 8000, ["q"])
    [result] = eventually(
        lambda: [one for one in site.admin.events(kind="port.result") if one["request"] == event["id"]]
    )
    assert result["detail"]["status"] == 200 and result["detail"]["bytes_sent"] > len(reply.content)


def test_no_port_is_public(site):
    other, (_, cookie) = serving(site.agent("neighbour", **ROLE)), link(site)
    refused = [
        get(f"{site.app.url}/stranger"),
        get(f"{site.app.url}/stranger", other.token),
        get(f"{site.app.url}/stranger", {"E2B-Traffic-Access-Token": site.owner.token}),
        get(f"{site.app.url}/stranger", {"Cookie": "fumehood_link=guess"}),
        get(f"{site.app.url}/stranger", cookie | {"Origin": other.url, "Sec-Fetch-Site": "same-site"}),
        get(site.app.url.replace("8000-", "8001-"), cookie),
        get(other.url, cookie),
    ]

    assert [reply.status_code for reply in refused] == [403] * len(refused) and not seen(site, "/stranger")
    assert site.admin.events(kind="port.refused", sandbox=site.app.id)


def test_ports_need_the_permission_and_the_sandbox(site):
    plain = site.agent("plain")
    with pytest.raises(Forbidden, match=r"ports\.open"):
        plain.post(f"sandboxes/{plain.sandbox()}/ports/8000/links/")
    with pytest.raises(Forbidden, match="only its owner"):
        site.admin.post(f"sandboxes/{site.app.id}/ports/8000/access/")
    with pytest.raises(NotFound):
        site.agent("neighbour", **ROLE).post(f"sandboxes/{site.app.id}/ports/8000/access/")
    with pytest.raises(Invalid, match="kept for the E2B SDK"):
        site.owner.post(f"sandboxes/{site.app.id}/ports/49999/links/")


@pytest.mark.parametrize("how", ["revoked", "expired", "lockdown", "permission", "token"])
def test_an_open_visit_ends_with_its_right(site, how):
    token = site.admin.post("tokens/", {"account": "owner"})
    id, cookie = link(site, Api(site.url, token["token"]), expires_in=3 if how == "expired" else 600)
    end = {
        "revoked": lambda: site.owner.delete(f"sandboxes/{site.app.id}/links/{id}/"),
        "expired": lambda: None,
        "lockdown": lambda: site.admin.put("lockdown/", {"on": True}),
        "permission": lambda: site.admin.patch("roles/owner/", {"permissions": ["sandboxes.create"]}),
        "token": lambda: site.admin.post(f"tokens/{token['id']}/revoke/"),
    }[how]
    try:
        with opened(f"{site.app.url}/drip", cookie) as reply, pytest.raises(httpx.TransportError):
            assert reply.status_code == 200
            end()
            give_up = time.monotonic() + 30
            assert all(time.monotonic() < give_up for _ in reply.iter_raw())
        assert get(site.app.url, cookie).status_code == 403
    finally:
        site.admin.put("lockdown/", {"on": False})
        site.admin.patch("roles/owner/", ROLE)


def test_a_port_where_nothing_listens_says_so(site):
    reply = get(site.app.url.replace("8000-", "8001-"), site.app.token)

    assert reply.status_code == 502 and "8001" in reply.text


def test_a_visitor_who_never_reads_is_cut_off_and_visits_are_bounded(site):
    with opened(f"{site.app.url}/flood", site.app.token):
        eventually(lambda: "did not read" in json.dumps(site.admin.events(kind="port.result")))
    with contextlib.ExitStack() as stack:
        statuses = [stack.enter_context(opened(f"{site.app.url}/drip", site.app.token)).status_code for _ in range(5)]
    assert statuses == [200] * 4 + [429]
    eventually(lambda: get(site.app.url, site.app.token).status_code == 200)


def test_no_rule_leads_from_a_sandbox_to_the_ingress(site):
    url = f"http://self.example:{httpx.URL(site.app.url).port}"
    site.apply({"hosts": {"self.example": "127.0.0.1"}, "profiles": {"self": {"allow": [url]}}})

    assert site.admin.get("profiles/self/explain/", url=url)["reason"] == "forbidden_address"


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_forward_hides_the_consoles_cookies_whatever_the_method_and_the_pieces(size):
    def request(session, csrf):
        return b"m-search * HTTP/1.1\r\nCookie: fumehood_session=%b; __Host-fumehood_csrf=%b; a=1\r\n" % (session, csrf)

    mask, sent = CookieMask(), request(b"s3" * 16, b"Cs" * 16)

    assert b"".join(mask.apply(sent[at : at + size]) for at in range(0, len(sent), size)) == request(*[b"x" * 32] * 2)


@pytest.mark.vm
def test_a_visit_resumes_a_sandbox_only_under_auto_resume(appliance):
    owner = appliance.agent("visiting", **ROLE)
    with sdk.as_agent(owner), Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}) as sandbox:
        apps = serving(owner, sandbox.sandbox_id), serving(owner)
        for app in apps:
            owner.post(f"sandboxes/{app.id}/pause/")

        assert [get(app.url, app.token).status_code for app in apps] == [200, 502]
    owner.delete(f"sandboxes/{apps[1].id}/")


@pytest.mark.vm
def test_forward_serves_a_real_vms_port_on_loopback(appliance):
    owner = appliance.agent("forwarding", **ROLE)
    app = serving(owner)
    command = [*appliance.command, "sandbox", "forward", app.id, "8000", "--local-port", "0"]
    with subprocess.Popen(
        command, env=appliance.env | {"FUMEHOOD_TOKEN": owner.token}, stdout=subprocess.PIPE
    ) as forward:
        try:
            port = int(re.search(rb":(\d+)", forward.stdout.readline())[1])
            with socket.create_connection(("127.0.0.1", port), 60) as sock:
                sock.sendall(b"GET /forwarded HTTP/1.0\r\nCookie: a=1; fumehood_session=abc\r\n\r\n")
                assert sock.makefile("rb").read().endswith(b'{"Cookie": "a=1; fumehood_session=xxx"}')
        finally:
            forward.terminate()
    assert get(app.url, app.token).status_code == 200
    assert [one["scheme"] for one in owner.events(sandbox=app.id, kind="port.request")] == ["tcp", "http"]
    owner.delete(f"sandboxes/{app.id}/")
    assert get(app.url, app.token).status_code == 502
