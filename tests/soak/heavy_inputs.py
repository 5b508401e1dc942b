"""The heaviest things that one caller may do. Each sets the scene, and yields a function that does it once."""

import contextlib
import itertools
import json
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.machines.launchers import eventually
from tests.soak.streams import FAILURES, Stream, socket_of
from tests.upstreams import Upstream

ALL = []
HOST = "busy.corp.example"
SHARED = [f"GET https://host{number}.corp.example/data" for number in range(5000)]
serial = itertools.count()


def heavy(function):
    ALL.append(contextlib.contextmanager(function))
    return ALL[-1]


def in_parallel(count, function):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, range(count)))


def raw_client(agent):
    """With no bound on its connections."""
    limits = httpx.Limits(max_connections=None)
    return httpx.Client(base_url=agent.http.base_url, headers=agent.http.headers, limits=limits, timeout=120)


def many_profiles(shared):
    own = {f"team-{number}": {"include": ["shared"], "allow": [f"team{number}.corp.example"]} for number in range(200)}
    return {"profiles": {"shared": {"allow": shared}, **own}}


def answer(call):
    call.server_name = call.target = call.query = ""  # The server keeps its calls, and these are large.
    if call.path == "/large":
        call.start(headers={"Content-Length": 1 << 30})
        for _ in range(1 << 14):
            call.send(bytes(1 << 16))
    else:
        call.reply()
    call.path = ""


@contextlib.contextmanager
def sandboxes(appliance, profiles):
    """Yields the upstream, and for each profile a function that opens a stream to it from a sandbox of a new agent."""
    with Upstream(handler=answer) as upstream:
        upstream.url = f"http://{HOST}:{upstream.port}"
        appliance.apply({"hosts": {HOST: "127.0.0.1"}, "profiles": {"busy": {"allow": [upstream.url]}}})
        agent = appliance.agent(f"busy-{next(serial)}")
        ids = [agent.sandbox(profile=profile, memory_mib=512) for profile in profiles]
        paths = [socket_of(appliance, id) for id in ids]
        yield upstream, [lambda path=path: Stream(path, HOST, upstream.port) for path in paths]
        for id in ids:
            agent.delete(f"sandboxes/{id}/")


@contextlib.contextmanager
def blocked_agent(appliance):
    """An agent whose one place is taken, so that all it submits stays in the queue. Yields it and the task there."""
    name = f"blocked-{next(serial)}"
    agent = appliance.agent(name, limits={"concurrent": 1})
    first = agent.submit("echo up; sleep 900", timeout=900)
    agent.await_output(first, "up")
    agent.name = name
    yield agent, first
    appliance.admin.post(f"agents/{name}/suspend/", {"why": "it is over"})
    eventually(lambda: not appliance.admin.get("tasks/", owner=name, state="queued", limit=1)["results"])


@heavy
def a_large_site_is_checked_and_patched(appliance):
    appliance.apply(many_profiles(SHARED))

    def load():
        edited = [f"{SHARED[0]}/{next(serial)}/", *SHARED[1:]]
        appliance.admin.call("POST", "site/apply/?check=true", content=json.dumps(many_profiles(edited)))
        appliance.admin.patch("profiles/shared/", {"allow": edited})

    yield load


@heavy
def its_profiles_are_opened_in_the_console(appliance):
    with httpx.Client(base_url=f"{appliance.url}/console/", timeout=120) as browser:
        browser.get("sign-in/")
        form = {"username": "admin", "password": appliance.password}
        browser.post("sign-in/", data={**form, "csrfmiddlewaretoken": browser.cookies["fumehood_csrf"]})

        def load():
            for name in ("shared", f"team-{next(serial) % 200}"):
                assert browser.get(f"profiles/{name}/").status_code == 200

        yield load


@heavy
def a_shared_profile_changes_under_32_sandboxes(appliance):
    with sandboxes(appliance, [f"team-{number}" for number in range(32)]) as (upstream, openers):
        appliance.admin.patch("profiles/shared/", {"allow": [upstream.url, *SHARED[1:]]})
        streams = [open_stream() for open_stream in openers]

        def load():
            path = f"/{next(serial)}"
            eventually(lambda: all(stream.get(path) == "ok" for stream in streams))
            appliance.admin.patch("profiles/shared/", {"deny": [f"{upstream.url}{path}"]})
            time.sleep(1)
            assert "ok" not in [stream.get(path) for stream in streams], "a change took more than a second to act"

        yield load


@heavy
def a_file_changes_1000_agents_and_10000_rules(appliance):
    def load():
        round = next(serial)
        site = {
            "profiles": {
                f"wide-{n}": {"allow": [f"h{n}-{m}.r{round}.example" for m in range(100)]} for n in range(100)
            },
            "roles": {f"wide-{round}": {"permissions": ["tasks.submit"]}},
            "agents": {f"wide-{n}": {"role": f"wide-{round}"} for n in range(1000)},
        }
        appliance.admin.call("POST", "site/apply/?check=true", content=json.dumps(site))
        appliance.apply(site)

    yield load


@heavy
def huge_tasks_are_queued_listed_and_stopped(appliance):
    task = {"command": ["echo", *["x" * 120_000] * 8]}

    def load():
        with blocked_agent(appliance) as (agent, _):
            statuses = Counter(agent.http.post("tasks/", json=task).status_code for _ in range(999))
            assert statuses[201] and set(statuses) <= {201, 429}, statuses
            assert len(agent.request("GET", "tasks/?limit=1000").content) < 32 << 20

    yield load


@heavy
def submissions_come_200_at_once(appliance):
    with blocked_agent(appliance) as (agent, _), raw_client(agent) as client:

        def load():
            statuses = in_parallel(200, lambda _: client.post("tasks/", json={"command": ["true"]}).status_code)
            assert set(statuses) <= {201, 429}, Counter(statuses)

        yield load


@heavy
def refused_calls_come_200_at_once(appliance):
    with raw_client(appliance.agent("refused")) as client:

        def load():
            statuses = in_parallel(200, lambda _: client.put("lockdown/", json={"on": True}).status_code)
            assert set(statuses) <= {403, 429}, Counter(statuses)

        yield load


@heavy
def uploads_come_30_at_once(appliance):
    agent, content = appliance.agent("uploader"), bytes(32 << 20)

    def upload(_):
        with contextlib.suppress(httpx.TransportError):  # A refusal may come before the body has been sent.
            client.post("uploads/", content=content)

    def load():
        in_parallel(30, upload)
        kept = list(agent.pages("uploads/"))
        assert sum(one["size"] for one in kept) <= 64 << 20
        for one in kept:
            agent.delete(f"uploads/{one['id']}/")

    with raw_client(agent) as client:
        yield load


@heavy
def two_agents_open_100_waits_and_hang_up(appliance):
    with blocked_agent(appliance) as one, blocked_agent(appliance) as other:

        def load():
            with contextlib.ExitStack() as stack:
                for agent, id in [one, other] * 100:
                    sock = stack.enter_context(socket.create_connection(("127.0.0.1", appliance.port)))
                    head = f"Host: 127.0.0.1\r\nAuthorization: Bearer {agent.token}\r\n"
                    sock.sendall(f"GET /api/v1/tasks/{id}/?wait=60 HTTP/1.1\r\n{head}\r\n".encode())
                time.sleep(2)
                appliance.admin.get(f"tasks/{one[1]}/", wait=1)  # Somebody else still gets a place.
            time.sleep(3)
            for agent, id in (one, other):
                agent.get(f"tasks/{id}/", wait=1)

        yield load


def flood(open_stream, connections, path):
    def ask(_):
        with contextlib.closing(open_stream()) as stream:
            until = time.monotonic() + 3
            while time.monotonic() < until:
                stream.get(path)

    in_parallel(connections, ask)


@heavy
def a_sandbox_floods_with_long_paths(appliance):
    with sandboxes(appliance, ["busy"]) as (_, [open_stream]):
        yield lambda: flood(open_stream, 16, "/" + "p" * 8000)


@heavy
def a_sandbox_floods_on_200_connections(appliance):
    with sandboxes(appliance, ["busy"]) as (_, [open_stream]):
        yield lambda: flood(open_stream, 200, "/")


@heavy
def two_sandboxes_leave_250_downloads_unread(appliance):
    with sandboxes(appliance, ["busy", "busy"]) as (_, openers):

        def load():
            with contextlib.ExitStack() as stack:
                for open_stream in openers * 250:
                    with contextlib.suppress(*FAILURES):
                        stack.enter_context(contextlib.closing(open_stream())).request("GET", "/large")
                time.sleep(4)

        yield load
