"""What one sandbox or account can take of the trail, the write lock and the gateway's memory; and its health."""

import contextlib
import threading
import time
import tracemalloc

import pytest

from appliance import heartbeat
from appliance.audit_quota import AuditQuota, event_size
from appliance.errors import Invalid
from appliance.gateway.journal import MAX_COMMIT_BYTES, MAX_COMMIT_EVENTS
from tests.gateway.rig import PATIENCE, until

LONG = "/" + "a" * 8000
MIB = 2**20


def test_an_account_over_its_share_of_the_trail_is_refused_with_one_alert(make_rig, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_AUDIT_MIB_PER_HOUR", "0.1")
    rig = make_rig()
    api = rig.upstream()
    loud, sibling, neighbour = (rig.sandbox(api.url) for _ in range(3))
    neighbour.regrant(owner="quiet-bot")
    line = loud.to(api)

    replies = [line.ask(LONG) for _ in range(60)]

    assert [reply.denied for reply in replies] == [None] * 12 + ["limit"] * 48
    assert "FUMEHOOD_AUDIT_MIB_PER_HOUR" in replies[-1].text
    assert (sibling.get(api).denied, neighbour.get(api).status, len(api.requests)) == ("limit", 200, 13)
    rig.stop()
    [alert] = [event for event in rig.events if event.get("severity") == "alert"]
    assert (alert["kind"], alert["actor"]) == ("audit.quota_exceeded", "ci-bot")
    assert sum(event["count"] for event in rig.events if event.get("verdict") == "denied") == 49
    assert sum(map(event_size, rig.events)) < 0.12 * MIB


def test_the_quota_comes_back_with_time_but_does_not_pile_up():
    now = 0
    quota = AuditQuota(1, lambda: now)
    assert quota.charge("bot", MIB - 1) is None
    assert quota.charge("bot", 9 * MIB)
    assert (quota.exceeded("bot"), quota.exceeded("other"), quota.charge("bot", 1)) == (True, False, None)

    now = 61
    assert not quota.exceeded("bot")

    now = 1e6
    assert quota.charge("bot", MIB)
    assert quota.exceeded("bot")


def test_a_quota_of_nothing_is_refused(monkeypatch):
    monkeypatch.setenv("FUMEHOOD_AUDIT_MIB_PER_HOUR", "0")

    with pytest.raises(Invalid, match="more than 0"):
        AuditQuota.configured()


def backlog(rig, events):
    """Has the journal get these all at once, and returns the sizes of the commits that store them."""
    marks = []
    rig.before_commit = lambda: marks.append(len(rig.events))
    journal = rig.gateway._shared.journal
    rig.on_loop(lambda: [journal.note({"actor": "bot", **event}) for event in events])
    until(lambda: len(rig.events) == len(events))
    return [after - before for before, after in zip(marks, [*marks[1:], len(events)], strict=True)]


@pytest.mark.parametrize(
    ("path", "most"), [("/", MAX_COMMIT_EVENTS), (LONG, MAX_COMMIT_BYTES // 8000 + 1)], ids=["short", "long"]
)
def test_a_large_backlog_is_stored_in_order_in_short_commits(rig, path, most):
    rig.change()

    sizes = backlog(rig, [{"path": path, "port": number} for number in range(1000)])

    assert max(sizes) <= most
    assert [event["port"] for event in rig.events] == list(range(1000))


def test_a_commit_that_fails_in_a_backlog_loses_and_repeats_nothing(rig):
    rig.change()
    outcomes = iter([True, False])
    rig.before_commit = lambda: next(outcomes, True) or 1 / 0
    journal = rig.gateway._shared.journal

    rig.on_loop(lambda: [journal.note({"actor": "bot", "port": number}) for number in range(1000)])

    until(lambda: len(rig.events) >= 1000)
    assert [event["port"] for event in rig.events] == list(range(1000))


def test_every_connection_below_the_limit_keeps_its_upstream(rig):
    together = threading.Barrier(100, timeout=PATIENCE)
    api = rig.upstream(lambda call: (together.wait(), call.reply()), tls=False)
    guest = rig.sandbox(api.url)
    lines = [guest.to(api) for _ in range(100)]

    for _ in range(3):
        assert {line.reply().status for line in [line.start() for line in lines]} == {200}

    assert api.connections == 100


def test_a_full_pool_makes_room_for_the_latest_upstream(make_rig):
    rig = make_rig(connections=2)
    servers = [rig.upstream(tls=False) for _ in range(3)]
    guest = rig.sandbox(*[server.url for server in servers])
    [sandbox] = rig.gateway._sandboxes.values()

    for server in [*servers, servers[2]]:
        with contextlib.closing(guest.to(server)) as line:
            assert line.ask().status == 200
        until(lambda: not sandbox.connections)

    assert servers[2].connections == 1
    until(lambda: servers[0].open_connections == 0)


@pytest.mark.slow
def test_unread_downloads_hold_little_memory(rig):
    block, sent = bytes(MIB), []

    def endless(call):
        call.start(headers={"Content-Length": 2**40})
        while True:
            call.send(block)
            sent.append(1)

    api = rig.upstream(endless, tls=False)
    guest = rig.sandbox(api.url)
    lines = [guest.to(api) for _ in range(100)]
    tracemalloc.start()
    rig.callback(tracemalloc.stop)

    for line in lines:
        line.start()
    [sandbox] = rig.gateway._sandboxes.values()
    until(lambda: all(connection.guest._writer for connection in sandbox.connections))
    until(lambda: (before := len(sent), time.sleep(0.2)) and len(sent) == before)

    assert tracemalloc.get_traced_memory()[0] < 24 * MIB
    assert len(lines[0].head().read(4 * MIB)) == 4 * MIB


def test_idle_and_closed_connections_do_not_slow_a_download(rig):
    api = rig.upstream(lambda call: call.reply(bytes(MIB) if call.path == "/large" else b"ok"), tls=False)
    guest = rig.sandbox(api.url)
    [sandbox] = rig.gateway._sandboxes.values()
    largest = len(sandbox.scheduler.buffer.view)

    for _ in range(20):
        guest.get(api)
        with contextlib.closing(guest.to(api)) as line:
            line.ask("/large")

    until(lambda: len(sandbox.scheduler.buffer.view) == largest)


def complaint():
    return " ".join(heartbeat.complaints())


@pytest.mark.slow
def test_the_heartbeat_says_why_everything_is_denied(make_rig, monkeypatch):
    monkeypatch.setattr(heartbeat, "_beats", {})
    rig = make_rig()
    api = rig.upstream()
    guest = rig.sandbox(api.url)
    until(lambda: heartbeat._beats and not complaint())

    rig.before_poll = lambda: 1 / 0
    until(lambda: "the policy cannot be read" in complaint())
    rig.before_poll = lambda: None
    until(lambda: not complaint())

    rig.before_commit = lambda: 1 / 0
    assert guest.get(api).status == 503
    until(lambda: "the audit trail cannot be written" in complaint())
    rig.before_commit = lambda: None
    until(lambda: not complaint())


def test_the_heartbeat_tells_of_a_commit_that_hangs(make_rig, monkeypatch):
    monkeypatch.setattr(heartbeat, "_beats", {})
    rig, release = make_rig(stale_seconds=0.6), threading.Event()
    rig.before_commit = lambda: release.wait(PATIENCE)
    rig.change()

    rig.on_loop(rig.gateway._shared.journal.note, {"actor": "bot"})

    until(lambda: "hangs" in complaint())
    release.set()
    until(lambda: not complaint())
