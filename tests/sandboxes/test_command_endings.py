"""Every command that was recorded as started is recorded as ended, once. The agent is real, and runs on the host."""

import pytest
from django.utils import timezone

from appliance.audit.models import Event
from appliance.errors import Invalid
from appliance.sandboxes import command_ends, guest_setup, host, transitions, workspace
from appliance.sandboxes.models import OpenCommand, new_id
from tests.guest.conftest import hosted  # noqa: F401
from tests.guest.shell import finish
from tests.sandboxes.support import running

# ruff: noqa: F811

pytestmark = pytest.mark.django_db


@pytest.fixture
def space(agent, hosted, monkeypatch):
    monkeypatch.setattr(host, "guest", lambda *_: hosted.guest)
    monkeypatch.setattr(guest_setup, "placeholders", lambda _: {})
    return workspace.enter(agent, running(agent).id)


def ended():
    return [event.detail for event in Event.objects.filter(kind="command.ended").order_by("id")]


def test_an_end_that_no_caller_saw_is_recorded_once_in_the_starters_name(space, agent, hosted):
    command = space.start(["sh", "-c", "cat; exit 3"], stdin=True)
    command_ends.sweep()
    assert ended() == []
    hosted.guest.write_stdin(command.id, b"", close=True)
    finish(hosted.guest, command.id)
    command_ends.sweep()
    assert ended() == [{"command_id": command.id, "exit_code": 3}]
    list(space.follow(command.id))
    space.commands()
    command_ends.sweep()
    assert Event.objects.filter(kind="command.ended").values_list("actor", "token").get() == (
        agent.name,
        agent.token_id,
    )


def test_a_command_outlasts_a_pause_but_not_its_sandbox(space):
    command = space.start(["cat"], stdin=True)
    transitions.move(space.sandbox, state="pausing", snapshot_id=new_id())
    transitions.move(space.sandbox, state="paused", vm_id="", deadline=transitions.paused_until())
    command_ends.sweep()
    assert ended() == []
    transitions.end(space.sandbox.id, "destroyed")
    command_ends.sweep()
    assert ended() == [{"command_id": command.id, "why": "its sandbox ended (destroyed) before its exit was seen"}]


def test_a_command_that_never_started_is_closed_too(space):
    with pytest.raises(Invalid):
        space.start(["true"], cwd="/missing")
    OpenCommand.objects.create(sandbox=space.sandbox)  # The web process died before it could tell the guest.
    command_ends.sweep()
    assert ["/missing" in detail["why"] for detail in ended()] == [True]
    OpenCommand.objects.update(created_at=timezone.now() - command_ends.STARTING)
    command_ends.sweep()
    assert "never started" in ended()[1]["why"]
