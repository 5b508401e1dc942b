"""One caller, and everybody else: waits, floods and uploads, on real connections to the web process."""

import functools
import http.client
import json
import re
from contextlib import ExitStack, closing, contextmanager

import pytest

from appliance.access import concurrency, tokens
from appliance.audit.models import Event
from appliance.sandboxes import submission
from appliance.sandboxes.models import Image, Sandbox, Upload
from appliance.store.transactions import write_lock
from tests.accounts import make_caller
from tests.api.served import web_process
from tests.machines.launchers import eventually

pytestmark = [pytest.mark.slow, pytest.mark.django_db(transaction=True)]

TASK = {"command": ["true"]}
MIB = 1 << 20


class Web:
    def __init__(self, url, admin, connections):
        self.address, self.admin, self.connections = url.removeprefix("http://"), admin, connections

    def send(self, caller, method, route, body=None, **headers):
        """Send a request on a connection of its own, and leave the reply unread."""
        connection = self.connections.enter_context(closing(http.client.HTTPConnection(self.address, timeout=120)))
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, f"/api/v1/{route}", content, {"Authorization": f"Bearer {caller.token}", **headers})
        return connection

    def call(self, *request, **headers):
        with closing(self.send(*request, **headers)) as connection:
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

    def gauge(self, name):
        return float(re.search(rf"^fumehood_{name} (.*)", self.call(self.admin, "GET", "metrics/")[1], re.M)[1])

    def await_gauge(self, name, value, seconds=50):
        eventually(lambda: self.gauge(name) == value, seconds)


@pytest.fixture(scope="module")
def url_for():
    """Starting the process takes most of a test's time, so it is kept for as long as tests want the same settings."""
    with ExitStack() as running:

        @functools.lru_cache(maxsize=1)
        def start(**settings):
            running.close()
            return running.enter_context(web_process(DATABASE_WAIT=120, MAX_UPLOADS_MIB=4, STREAMS=40, **settings))

        yield start


@pytest.fixture
def serve(url_for, admin, agent, other_agent):
    Image.objects.create(name="base", digest=f"sha256:{'0' * 64}", size=1)

    @contextmanager
    def start(**settings):
        with ExitStack() as connections:
            web = Web(url_for(**settings), admin, connections)
            for caller in (admin, agent, other_agent):  # A token's first use is a write.
                assert web.call(caller, "GET", "me/")[0] == 200
            web.await_gauge("open_streams", 0)
            yield web

    return start


def statuses(connections):
    return [connection.getresponse().status for connection in connections]


def test_places_are_kept_for_accounts_that_hold_none_and_freed_when_clients_leave(serve, agent, other_agent, admin):
    routes = {one.name: f"tasks/{submission.submit(one, TASK).id}/" for one in (agent, other_agent)}
    with serve() as web:
        waits = [web.send(agent, "GET", f"{routes[agent.name]}?wait=60") for _ in range(20)]
        web.await_gauge("open_streams", 20)
        waits += [web.send(other_agent, "GET", f"{routes[other_agent.name]}?wait=60") for _ in range(16)]
        web.await_gauge("open_streams", 36)

        status, text = web.call(other_agent, "GET", f"{routes[other_agent.name]}?wait=0.1")
        assert status == 429 and "keeps the rest for accounts that hold none" in text
        assert web.call(admin, "GET", f"{routes[agent.name]}?wait=0.1")[0] == 200

        for connection in waits:
            connection.close()
        web.await_gauge("open_streams", 0, 20)
        assert web.call(other_agent, "GET", f"{routes[other_agent.name]}?wait=0.1")[0] == 200


@pytest.mark.parametrize(
    ("route", "body", "status", "kind"),
    [("tasks/", TASK, 201, "task.submitted"), ("profiles/", {"name": "mine"}, 403, "access.refused")],
    ids=["submissions", "refused calls"],
)
def test_a_flood_waits_behind_itself_and_is_all_answered(serve, agent, other_agent, route, body, status, kind):
    with serve() as web:
        with write_lock():  # So the whole flood has arrived before any of it is served.
            flood = [web.send(agent, "POST", route, body) for _ in range(200)]
            web.await_gauge("waiting_requests", 200 - concurrency.AT_ONCE)
            neighbour = web.send(other_agent, "POST", "tasks/", TASK)
            assert web.call(other_agent, "GET", "tasks/")[0] == 200
        assert statuses([neighbour, *flood]) == [201, *[status] * 200]
    written = Event.objects.get(kind="task.submitted", actor=other_agent.name)
    assert Event.objects.filter(kind=kind, actor=agent.name, id__lt=written.id).count() < 20


def test_a_flood_of_waiting_writers_lets_another_account_write(serve, agent, other_agent):
    """Requests that hold a place have left their account's queue, but still take turns at the write lock."""
    with serve() as web:
        with write_lock():
            flood = [web.send(agent, "POST", "sandboxes/?wait=0", {}) for _ in range(30)]
            web.await_gauge("open_streams", 30)
            neighbour = web.send(other_agent, "POST", "sandboxes/?wait=0", {})
            web.await_gauge("open_streams", 31)
        assert set(statuses([neighbour, *flood])) == {201}
    number = Sandbox.objects.get(owner_name=other_agent.name).number
    assert Sandbox.objects.filter(number__lt=number).count() < 15


def test_a_flood_past_the_queue_is_refused_and_leaves_room_even_for_its_own_lockdown(serve, operator, agent, system):
    most = concurrency.MOST_WAITING * 2 // 3
    with serve() as web:
        assert web.call(operator, "GET", "me/")[0] == 200
        web.gauge("open_streams")
        stalled = [web.send(operator, "POST", "tasks/", Content_Length=2) for _ in range(concurrency.AT_ONCE + most)]
        web.await_gauge("waiting_requests", most)

        status, text = web.call(operator, "GET", "me/")
        assert (status, json.loads(text)["code"]) == (429, "rate_limited")
        assert set(statuses([web.send(agent, "GET", "me/") for _ in range(50)])) == {200}
        assert web.call(operator, "PUT", "lockdown/", {"on": True})[0] == 200

        stalled.pop().close()
        tokens.revoke(system, operator.token_id)
        for connection in stalled:
            connection.send(b"{}")
        assert set(statuses(stalled)) == {401}


def test_a_request_that_waited_is_judged_by_its_token_as_it_is_then(serve, agent, system):
    with serve() as web:
        stalled = [web.send(agent, "POST", "tasks/", Content_Length=2) for _ in range(concurrency.AT_ONCE + 1)]
        web.await_gauge("waiting_requests", 1)
        reader = web.send(agent, "GET", "tasks/")
        web.await_gauge("waiting_requests", 2)
        tokens.revoke(system, agent.token_id)
        for connection in stalled:
            connection.close()
        assert statuses([reader]) == [401]


def test_bytes_in_flight_count_against_the_quota_of_uploads(serve, agent, other_agent, settings):
    before = set(settings.LAYOUT.uploads.iterdir())

    def files():
        return set(settings.LAYOUT.uploads.iterdir()) - before

    with serve() as web:
        assert web.call(agent, "POST", "uploads/", Content_Length=5 * MIB)[0] == 413
        first, second = (web.send(agent, "POST", "uploads/", Content_Length=2 * MIB) for _ in range(2))
        eventually(lambda: len(files()) == 2, 30)
        assert statuses([web.send(agent, "POST", "uploads/", Content_Length=2 * MIB) for _ in range(28)]) == [429] * 28
        assert web.call(agent, "POST", "uploads/", iter([b"chunked"]))[0] == 429
        assert web.call(other_agent, "POST", "uploads/", b"x")[0] == 201

        first.send(bytes(2 * MIB))
        assert statuses([first]) == [201]
        second.close()
        web.await_gauge("open_streams", 0)
        assert web.call(agent, "POST", "uploads/", iter([bytes(2 * MIB), b"x"]))[0] == 429
        assert web.call(agent, "POST", "uploads/", iter([bytes(2 * MIB)]))[0] == 201
    assert files() == {upload.path for upload in Upload.objects.all()} and len(files()) == 3


def test_what_one_account_adds_to_the_trail_is_bounded(serve, agent, other_agent, operator):
    suspended = make_caller("suspended-bot", "coder")
    with serve(AUDIT_MIB_PER_HOUR=0.02) as web:
        assert web.call(operator, "POST", f"agents/{suspended.name}/suspend/", {})[0] == 200
        floods = [
            (agent, "PUT", "lockdown/", {"on": True}),
            (suspended, "GET", "me/"),
            (operator, "POST", "tasks/", TASK),
        ]
        for caller, *request in floods:
            replies = [web.call(caller, *request) for _ in range(80)]
            done = sum(status != 429 for status, _ in replies)
            assert 10 < done < 60 and "FUMEHOOD_AUDIT_MIB_PER_HOUR" in max(replies)[1]
            events = Event.objects.filter(actor=caller.name)
            assert events.filter(kind__in=["access.refused", "task.submitted"]).count() == done
            assert [event.severity for event in events.filter(kind="audit.quota_exceeded")] == ["alert"]
        assert web.call(other_agent, "POST", "tasks/", TASK)[0] == 201
        assert web.call(operator, "PUT", "lockdown/", {"on": True})[0] == 200
