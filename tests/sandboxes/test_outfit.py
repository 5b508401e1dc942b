"""The stand-in range, and input, for a guest agent of today and for one of release 0.1.0."""

import pytest

from appliance import environment
from appliance.audit.models import Event
from appliance.errors import Invalid
from appliance.machines.guest import OldAgent
from appliance.sandboxes import guest_setup, lifecycle
from appliance.sandboxes.stdin import Input
from tests.guest.conftest import guest, hosted  # noqa: F401
from tests.guest.shell import finish, start
from tests.guest.test_abilities import old  # noqa: F401
from tests.guest.test_capture import address_of
from tests.guest.test_prepare import OUR_PEM

# ruff: noqa: F811


@pytest.mark.parametrize(
    "text", ["nonsense", "100.64.0.1/16", "100.64.0.0/24", "127.0.0.0/16", "240.0.0.0/8", "fd00::/8"]
)
def test_a_range_that_cannot_work_is_refused(monkeypatch, text):
    monkeypatch.setenv("FUMEHOOD_STAND_IN_RANGE", text)
    with pytest.raises(Invalid, match="FUMEHOOD_STAND_IN_RANGE must be an IPv4 range"):
        environment.check()


@pytest.mark.django_db
def test_an_old_agent_resumes_with_its_own_range_and_that_is_recorded(
    agent, guest, old, monkeypatch, settings, tmp_path
):
    monkeypatch.setenv("FUMEHOOD_STAND_IN_RANGE", "100.64.0.0/16")
    settings.LAYOUT = type(settings.LAYOUT)(tmp_path)
    settings.LAYOUT.ca_certificate.parent.mkdir(parents=True, exist_ok=True)
    settings.LAYOUT.ca_certificate.write_bytes(OUR_PEM)
    sandbox = lifecycle.create(agent, {})
    for one in (guest, old):
        guest_setup.prepare(one, sandbox)
    assert [address_of(one, "a.example") for one in (guest, old)] == ["100.64.1.1", "198.18.1.1"]
    assert "stand-in addresses" in Event.objects.get(kind="sandbox.outdated", sandbox=sandbox.id).detail["why"]


def test_an_old_agent_takes_input_but_cannot_be_asked_how_much(old):
    command = start(old, ["cat"], stdin=True)
    with pytest.raises(OldAgent):
        Input(lambda: old, command, 1).write(b"never")
    target = Input(lambda: old, command)
    assert target.write(b"whole") == 5 and target.close()
    assert finish(old, command).stdout == b"whole"
