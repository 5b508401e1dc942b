"""Users and agents: first start, passwords, suspension, and what outlives them."""

import pytest

from appliance.access import accounts, roles
from appliance.access.authentication import authenticate
from appliance.access.models import Account
from appliance.audit.models import Event
from appliance.errors import Conflict, Forbidden, Invalid, NotFound, Unauthenticated
from appliance.store import generation


def test_the_first_start_makes_one_admin(db):
    password, token = accounts.ensure_admin()
    assert authenticate(token).can("access.manage")
    assert Account.objects.get().check_password(password)
    assert accounts.ensure_admin() is None
    assert not any(secret in str(list(Event.objects.values())) for secret in (password, token))


def test_a_new_user_has_no_password_until_one_is_set(admin):
    accounts.save(admin, "user", "new", {"role": "auditor"})
    assert not Account.objects.get(name="new").has_usable_password()
    with pytest.raises(Invalid, match="at least 12 characters") as caught:
        accounts.reset_password(admin, "new", "hunter2")
    assert "hunter2" not in str(caught.value)
    accounts.reset_password(admin, "new", "plover quince anvil")
    assert Account.objects.get(name="new").check_password("plover quince anvil")


def test_changing_ones_password_takes_the_old_one(system, admin):
    with pytest.raises(Forbidden, match="your own password"):
        accounts.reset_password(admin, "admin")
    old = accounts.reset_password(system, "admin")
    admin.still_valid()
    with pytest.raises(Invalid, match="wrong"):
        accounts.change_password(admin, "guess", "plover quince anvil")
    accounts.change_password(admin, old, "plover quince anvil")
    assert Account.objects.get().check_password("plover quince anvil")


def test_an_agent_gets_no_password(admin, agent):
    with pytest.raises(NotFound):
        accounts.reset_password(admin, "ci-bot")


def test_a_suspended_agent_is_refused_until_it_is_resumed(operator, agent):
    before = generation.current()
    accounts.suspend(operator, "ci-bot", "odd traffic")
    event = Event.objects.get(kind="agent.suspended")
    assert (event.actor, event.subject, event.detail) == ("operator", "agent:ci-bot", {"why": "odd traffic"})
    assert generation.current() > before
    assert not agent.still_valid()
    assert not agent.can("tasks.submit")
    with pytest.raises(Forbidden, match="suspended"):
        authenticate(agent.token)

    accounts.resume(operator, "ci-bot")
    assert authenticate(agent.token).can("tasks.submit")


def test_an_operator_cannot_lock_an_admin_out(operator, admin):
    with pytest.raises(NotFound):
        accounts.suspend(operator, "admin")


def test_a_deleted_agent_loses_its_tokens_and_keeps_its_history(admin, agent):
    event = agent.record("task.submitted")
    accounts.delete(admin, "agent", "ci-bot")
    assert Event.objects.get(id=event).actor == "ci-bot"

    accounts.save(admin, "agent", "ci-bot", {"role": "coder"})
    assert Account.objects.get(name="ci-bot").events_after > event
    assert not agent.still_valid()
    with pytest.raises(Unauthenticated):
        authenticate(agent.token)


@pytest.mark.parametrize("name", ["admin", "Admin", "system", "SYSTEM"])
def test_no_agent_can_pass_for_someone_else(admin, name):
    with pytest.raises(Conflict):
        accounts.save(admin, "agent", name, {"role": "auditor"})


def test_a_role_in_use_is_not_deleted(admin, agent):
    with pytest.raises(Conflict, match='role "coder" is in use by agent "ci-bot"'):
        roles.delete(admin, "coder")
    accounts.delete(admin, "agent", "ci-bot")
    assert roles.delete(admin, "coder").action == "deleted"


def test_an_open_stream_learns_of_a_changed_role(admin, agent):
    roles.save(admin, "coder", {})
    assert agent.still_valid()
    assert not agent.can("tasks.submit")
