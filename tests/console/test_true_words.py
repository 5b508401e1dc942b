"""Pages say how things really stand, and pass on what the services refuse or warn of."""

import pytest

from appliance.access import accounts
from appliance.egress import lockdown
from tests.accounts import make_caller
from tests.console.support import PASSWORD, events, words


def test_the_only_admin_who_can_sign_in_keeps_the_role(console, system):
    make_caller("no-password", "admin", "user")
    page = console.post("users/admin/edit/", **console.fields("users/admin/edit/") | {"role": "auditor"})
    assert page.status_code == 409 and accounts.get(system, "user", "admin").role.name == "admin"


def test_a_new_password_must_differ_from_the_old(console):
    page = console.post("account/", old=PASSWORD, password=PASSWORD, again=PASSWORD)
    assert list(page.context["form"].errors) == ["password"] and not events("password.changed")


def test_a_deactivated_users_token_shows_as_refused_and_can_be_revoked(console, system):
    make_caller("leaver", "auditor", "user")
    accounts.save(system, "user", "leaver", {"role": "auditor", "active": False})
    text = words(console.get("users/leaver/"))
    assert "Refused" in text and "Revoke" in text and "Active" not in text


@pytest.mark.parametrize("address", ["secrets/llm-key/rotate/", "secrets/llm-key/edit/"])
def test_a_secret_that_is_a_common_word_is_warned_of(console, coder, address):
    for value, warned in (("test", True), ("sk-4f9a1c7e20b8d63f5a17", False)):
        assert console.post(address, **console.fields(address) | {"value": value}).status_code == 302
        assert ("notice warn" in console.get("secrets/").content.decode()) == warned


def test_the_second_to_lock_down_is_told_who_was_first(console, operator):
    lockdown.switch(operator, True, "a leak")
    console.post("settings/lockdown/", why="a second reason")
    text = words(console.get("settings/"))
    assert "already, by operator" in text and "All egress is now denied" not in text
    assert "a second reason" in words(console.get("audit/"))
