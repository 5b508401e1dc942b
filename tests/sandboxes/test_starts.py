"""What becomes of a start that fails or is interrupted. The launcher and the guest are stand-ins."""

import time
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from django.utils import timezone

from appliance.machines.guest import GuestFault
from appliance.sandboxes import guest_setup, host, lifecycle, submission, transitions
from appliance.worker import provision, reconciler, steps
from appliance.worker.pool import Pool
from tests.sandboxes.support import paused, running

pytestmark = pytest.mark.django_db


@pytest.fixture
def machines(monkeypatch):
    launcher, guest = MagicMock(), MagicMock()
    guest.__enter__.return_value = guest
    monkeypatch.setattr(host, "launcher", lambda: launcher)
    monkeypatch.setattr(host, "guest", lambda vm_id: guest)
    monkeypatch.setattr(host, "require_room", lambda: None)
    monkeypatch.setattr(guest_setup, "prepare", lambda guest, sandbox: None)
    monkeypatch.setattr(provision, "pool", Pool())
    return SimpleNamespace(launcher=launcher, guest=guest)


def go_through(agent, machines, *fates):
    task = submission.submit(agent, {"command": ["true"]})
    for fate in fates:
        assert task.state == "queued"
        transitions.move(task, state="starting", vm_id="a" * 20, attempts=task.attempts + 1)
        if fate == "interrupted":
            provision.recover(task)
        else:
            machines.guest.wait_ready.side_effect = GuestFault("no answer") if fate == "silent" else None
            provision.provision(task)
    return task


def test_the_workers_deaths_are_held_against_neither_the_task_nor_its_template(agent, machines):
    assert go_through(agent, machines, *["interrupted"] * 9, "silent", "answers").state == "running"
    machines.launcher.drop_template.assert_not_called()


def test_work_that_always_interrupts_the_worker_ends(agent, machines):
    task = go_through(agent, machines, *["interrupted"] * 10)
    assert (task.state, task.error) == ("error", "the worker was interrupted 10 times while it started this")


def test_a_start_is_tried_three_times(agent, machines):
    task = go_through(agent, machines, "silent", "interrupted", "silent", "silent")
    assert (task.state, task.error) == ("error", "it could not be started in 3 attempts: no answer")


def test_only_two_silent_clones_in_a_row_cost_their_template(agent, machines):
    for _ in range(2):
        go_through(agent, machines, "silent", "answers")
    machines.launcher.drop_template.assert_not_called()
    task = go_through(agent, machines, "silent", "silent", "answers")
    assert task.state == "running"
    machines.launcher.drop_template.assert_called_once_with(task.shape)


@pytest.mark.parametrize("hours", [3, -3])
def test_a_step_of_the_clock_just_after_the_start_leaves_the_timeout_as_it_was(agent, machines, monkeypatch, hours):
    task = go_through(agent, machines, "answers")
    machines.launcher.set_time_left.assert_called_once_with(task.vm_id, task.timeout + provision.GRACE_SECONDS)
    stepped = timezone.now() + timedelta(hours=hours)
    monkeypatch.setattr(timezone, "now", lambda: stepped)
    monkeypatch.setattr(reconciler.Follower, "start", lambda follower: None)
    for seconds, ending in ((task.timeout - 60, ""), (task.timeout, "timed_out")):
        reconciler.Reconciler()._advance(task, time.monotonic() + seconds)
        task.refresh_from_db()
        assert task.ending == ending


def test_a_resume_begins_with_no_failures_counted(agent):
    sandbox = paused(agent)
    transitions.move(sandbox, attempts=3, interruptions=9)
    resumed = lifecycle.resume(agent, sandbox.id)
    assert (resumed.state, resumed.attempts, resumed.interruptions) == ("queued", 0, 0)


def test_an_overdue_sandboxs_vm_is_given_no_time_rather_than_less(agent, machines, monkeypatch):
    sandbox = running(agent)
    transitions.move(sandbox, deadline=timezone.now() - timedelta(hours=1))
    machines.launcher.machines.return_value = [SimpleNamespace(id=sandbox.vm_id, alive=True, deadline=time.time())]
    monkeypatch.setattr(steps, "dispatch", lambda step, key: step.call_local(key))
    reconciler.Reconciler()._survey([sandbox])
    machines.launcher.set_time_left.assert_called_once_with(sandbox.vm_id, 0)
