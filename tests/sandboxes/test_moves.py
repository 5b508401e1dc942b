"""The table of moves, and what pausing, resuming, forking and ending keep."""

from datetime import timedelta

import pytest
from django.utils import timezone

from appliance.access import accounts, roles
from appliance.audit.models import Event
from appliance.errors import Conflict, Forbidden, Unavailable
from appliance.sandboxes import host, lifecycle, submission, transitions
from appliance.sandboxes.models import Sandbox
from appliance.sandboxes.states import FINAL, MOVES, UNFINISHED, State
from appliance.worker import pool, steps
from tests.accounts import CODER, make_caller
from tests.sandboxes.support import paused, running, start

pytestmark = pytest.mark.django_db

TRUE = {"command": ["true"]}


@pytest.fixture
def clock(monkeypatch):
    """`clock(seconds)` moves the wall clock, which otherwise stands still."""
    now = [timezone.now()]
    monkeypatch.setattr(timezone, "now", lambda: now[0])
    return lambda seconds: now.insert(0, now[0] + timedelta(seconds=seconds))


def fields_for(state):
    return {
        "state": state,
        "vm_id": "a" * 20 if state in ("starting", "running", "pausing") else "",
        "snapshot_id": "b" * 20 if state in ("pausing", "paused") else "",
        "ended_at": timezone.now() if state in FINAL else None,
    }


@pytest.mark.parametrize("kind", MOVES)
def test_a_move_is_made_only_if_the_table_has_it(agent, kind):
    id = (submission.submit(agent, TRUE) if kind == "task" else lifecycle.create(agent, {})).id
    for before in (*MOVES[kind], *FINAL):
        for after in set(State) - {before}:
            Sandbox.objects.update(**fields_for(before))
            try:
                moved = transitions.move(Sandbox.objects.get(id=id), **fields_for(after))
            except transitions.IllegalMove:
                moved = False
            assert moved == (after in MOVES[kind].get(before, ())), (before, after)
            assert Sandbox.objects.get(id=id).state == (after if moved else before)


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"state": "starting"}, "no such move"),
        ({"state": "pausing"}, "snapshot"),
        ({"state": "destroyed", "vm_id": ""}, "has an end"),
        ({"state": "destroyed", "ended_at": timezone.now()}, "has a VM"),
        ({"ending": "stopped"}, "cannot be ending"),
    ],
)
def test_a_move_that_breaks_an_invariant_is_refused(agent, changes, why):
    with pytest.raises(transitions.IllegalMove, match=why):
        transitions.move(running(agent), **changes)


def test_a_resume_and_a_fork_keep_the_sandboxs_own_timeout_within_the_role(agent, system):
    assert lifecycle.resume(agent, paused(agent, timeout=3000).id).timeout == 3000
    assert lifecycle.fork(agent, running(agent, timeout=3000).id)[0].timeout == 3000
    assert lifecycle.resume(agent, paused(agent, timeout=3000).id, 50).timeout == 50
    sleeping = paused(agent, timeout=3000)
    roles.save(system, "coder", CODER | {"limits": {"timeout": 1000}})
    agent.confirm()
    assert lifecycle.fork(agent, sleeping.id)[0].timeout == 1000
    with pytest.raises(Forbidden, match="timeout 3000"):
        lifecycle.resume(agent, sleeping.id, 3000)


def test_the_first_start_stays_and_the_times_add_up(agent, api, worker, clock):
    sandbox = lifecycle.create(agent, {"timeout": 3000})
    Sandbox.objects.update(created_at=timezone.now())
    clock(2)
    worker.settle(sandbox)
    first_start = sandbox.started_at
    clock(38)
    lifecycle.pause(agent, sandbox.id)
    worker.settle()
    clock(3500)
    lifecycle.resume(agent, sandbox.id)
    clock(1)
    assert worker.settle(sandbox) == ["running"]
    clock(5)
    assert (sandbox.started_at, sandbox.running_seconds) == (first_start, 43)
    assert lifecycle.extend(agent, sandbox.id, 3595).timeout == 3600  # The role's limit counts from the resume.
    ended = api(agent).delete(f"sandboxes/{sandbox.id}/").json()
    assert ended["timings"] == {"queued": 3, "starting": 0, "running": 43, "paused": 3500}


def test_a_row_from_before_timings_were_summed_keeps_its_times():
    at = [timezone.now() + timedelta(seconds=seconds) for seconds in (0, 1, 3, 7)]
    row = Sandbox(created_at=at[0], claimed_at=at[1], started_at=at[2], ended_at=at[3])
    assert row.timings == {"queued": 1, "starting": 2, "running": 4, "paused": 0}


@pytest.mark.parametrize("then", ["paused", "destroyed", "timed_out"])
def test_copies_run_whatever_their_parent_does_next(agent, worker, then):
    parent = lifecycle.create(agent, {})
    worker.settle(parent)
    files, copies = parent.vm_id, lifecycle.fork(agent, parent.id, 3)
    if then == "paused":
        steps.pause_sandbox.call_local(lifecycle.pause(agent, parent.id).id)
    elif then == "destroyed":
        lifecycle.end(agent, "sandbox", parent.id)
    else:
        lifecycle.extend(agent, parent.id, 0)
    assert worker.settle(parent, *copies) == [then, "running", "running", "running"]
    assert worker.launcher.vms == {copy.vm_id: files for copy in copies}
    assert list(worker.launcher.saved) == [parent.snapshot_id] * (then == "paused")


def test_copies_of_a_parent_that_policy_stopped_do_not_run(agent, worker):
    parent = lifecycle.create(agent, {})
    worker.settle()
    copies = lifecycle.fork(agent, parent.id, 2)
    transitions.end(parent.id, "stopped", "the tripwire")
    assert worker.settle(*copies) == ["error", "error"]
    assert copies[1].error.endswith("could not be copied: it was stopped: the tripwire")
    assert worker.launcher.vms == {}


def test_an_extension_at_the_deadline_either_holds_or_is_refused(agent, clock):
    early, late = running(agent, timeout=5), running(agent, timeout=5)
    clock(5)
    lifecycle.extend(agent, early.id, 499)
    for as_the_worker_read_it in (early, late):
        lifecycle.expire(as_the_worker_read_it)
    with pytest.raises(Conflict, match="timed_out"):
        lifecycle.extend(agent, late.id, 499)
    assert Sandbox.objects.get(id=early.id).state == "running"


def test_a_resume_at_the_end_of_a_pause_holds(agent, clock):
    sandbox = paused(agent)
    clock(8 * 86400)
    lifecycle.resume(agent, sandbox.id)
    lifecycle.expire(sandbox)
    assert Sandbox.objects.get(id=sandbox.id).state == "queued"


def test_a_timeout_of_nothing_expires_at_once_and_keeps_the_timeout(agent):
    sandbox = lifecycle.extend(agent, running(agent, timeout=900, on_timeout="pause").id, 0)
    assert (sandbox.state, sandbox.timeout) == ("pausing", 900)


@pytest.mark.parametrize("shrinks", ["role", "host"])
def test_a_resume_that_no_longer_fits_keeps_its_files(agent, system, worker, monkeypatch, shrinks):
    sandbox = lifecycle.resume(agent, paused(agent, memory_mib=1024).id)
    if shrinks == "role":
        roles.save(system, "coder", CODER | {"limits": {"memory_mib": 512}})
    else:
        monkeypatch.setenv("FUMEHOOD_MEMORY_MIB", "600")
    assert worker.settle(sandbox) == ["paused"]
    assert sandbox.snapshot_id and "memory" in sandbox.error


def test_room_for_a_snapshot_is_checked_at_its_peak(agent, worker, monkeypatch):
    sandbox, built = running(agent), []
    monkeypatch.setattr(pool, "build_template", lambda *arguments: built.append(arguments))
    worker.launcher.has_template = lambda shape: False
    for free_mib, fits in ((128 + 700, False), (128 + 1100, True)):  # Its 512 MiB exist twice for a moment.
        monkeypatch.setattr(host.shutil, "disk_usage", lambda _, free=free_mib: type("Usage", (), {"free": free << 20}))
        pool.Pool().refill(sandbox.shape)
        assert bool(built) == fits
        for save in (lifecycle.fork, lifecycle.pause):
            if fits:
                save(agent, sandbox.id)
            else:
                with pytest.raises(Unavailable, match="this needs 1056 MiB"):
                    save(agent, sandbox.id)


def test_a_role_that_only_contains_ends_anyones_work_and_learns_nothing_of_it(api, agent):
    guard = api(make_caller("guard", {"permissions": ["work.contain"]}))
    private = {"labels": {"customer": "hush"}, "profile": "coding", "secrets": ["llm-key"]}
    task, sandbox = submission.submit(agent, {"command": ["echo", "hush"], **private}), running(agent, **private)
    replies = [guard.post(f"tasks/{task.id}/cancel/"), guard.delete(f"sandboxes/{sandbox.id}/")]
    assert [reply.json()["state"] for reply in replies] == ["cancelled", "destroyed"]
    assert not any(word in reply.content for reply in replies for word in (b"hush", b"llm-key"))
    assert (guard.get(f"tasks/{task.id}/").status_code, guard.get("tasks/").json()["results"]) == (404, [])


def test_an_ordinary_end_is_no_error(api, agent, operator, worker):
    task = start(submission.submit(agent, TRUE))
    api(operator).post(f"tasks/{task.id}/cancel/", {"why": "wrong branch"})
    worker.guest.signal.side_effect = Unavailable("no answer")
    worker.settle()
    shown = api(agent).get(f"tasks/{task.id}/").json()
    expected = {"state": "cancelled", "error": None, "ended_by": "operator", "end_reason": "wrong branch"}
    assert {name: shown[name] for name in expected} == expected
    assert api(agent).delete(f"sandboxes/{running(agent).id}/").json()["error"] is None
    assert Event.objects.get(kind="sandbox.ended").detail == {"state": "destroyed", "by": "ci-bot"}


def test_work_that_a_suspension_stops_says_who_and_why(agent, operator, worker):
    sandbox = lifecycle.create(agent, {})
    worker.settle()
    task = submission.submit(agent, TRUE)
    accounts.suspend(operator, "ci-bot", "it leaks")
    assert worker.settle(sandbox, task) == ["stopped", "stopped"]
    for one in (sandbox, task):
        assert (one.error, one.ended_by) == ('agent "ci-bot" was suspended by operator: it leaks', "operator")
        event = Event.objects.get(kind=f"{one.kind}.stopped")
        assert (event.actor, event.detail["why"]) == ("operator", one.error)
    assert not Sandbox.objects.filter(state__in=UNFINISHED).exists()
