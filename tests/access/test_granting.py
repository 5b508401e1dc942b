"""Nobody grants what they do not hold, by any route, and the last admin stays."""

import pytest

from appliance.access import accounts, roles, tokens
from appliance.access.models import Account, Role
from appliance.audit.models import Event
from appliance.errors import Conflict, Forbidden
from appliance.site import sections
from appliance.site.apply import apply
from tests.accounts import CODER, make_caller

MANAGER = {**CODER, "permissions": [*CODER["permissions"], "access.manage", "site.manage"], "secrets": []}
WITHIN = {**CODER, "secrets": []}


@pytest.fixture
def manager(coder):
    return make_caller("manager", MANAGER, "user")


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"permissions": ["audit.view"]}, "the permission audit.view"),
        ({"profiles": ["public"]}, 'profile "public"'),
        ({"profiles": ["*"]}, "every profile"),
        ({"secrets": ["llm-key"]}, 'secret "llm-key"'),
        ({"images": ["*"]}, "every image"),
        ({"limits": {**CODER["limits"], "vcpus": 3}}, "vcpus above 2"),
        ({"limits": {"vcpus": 2, "memory_mib": 1024}}, "timeout above 3600"),
    ],
)
@pytest.mark.parametrize("name", ["new", "manager-role"])
def test_a_role_cannot_give_more_than_its_author_has(manager, name, more, words):
    before = [role.document for role in Role.objects.all()]
    with pytest.raises(Forbidden, match=words):
        roles.save(manager, name, {**WITHIN, **more})
    assert [role.document for role in Role.objects.all()] == before


def test_what_is_held_can_be_granted(manager):
    roles.save(manager, "helper", WITHIN)
    accounts.save(manager, "user", "junior", {"role": "helper"})
    password = accounts.reset_password(manager, "junior")
    token, _ = tokens.create(manager, "junior")
    assert Account.objects.get(name="junior").check_password(password)
    assert tokens.revoke(manager, token.id).state == "revoked"


ATTEMPTS = {
    "promote oneself": lambda me, admin: accounts.save(me, "user", "manager", {"role": "admin"}),
    "create a stronger agent": lambda me, admin: accounts.save(me, "agent", "bot", {"role": "coder"}),
    "the same by a file": lambda me, admin: apply(me, b"agents: {bot: {role: coder}}"),
    "demote a stronger user": lambda me, admin: accounts.save(me, "user", "admin", {"role": "manager-role"}),
    "deactivate them": lambda me, admin: accounts.save(me, "user", "admin", {"role": "admin", "active": False}),
    "delete them": lambda me, admin: accounts.delete(me, "user", "admin"),
    "reset their password": lambda me, admin: accounts.reset_password(me, "admin"),
    "make a token for them": lambda me, admin: tokens.create(me, "admin"),
    "revoke their token": lambda me, admin: tokens.revoke(me, admin.token_id),
    "weaken a stronger role": lambda me, admin: roles.save(me, "coder", WITHIN),
    "delete it": lambda me, admin: roles.delete(me, "coder"),
    "hand out a secret through a mirror": lambda me, admin: sections.save(
        me, "mirrors", {"pip": {"url": "https://llm.corp.example/v1/", "secret": "llm-key"}}
    ),
}


@pytest.mark.parametrize("attempt", ATTEMPTS.values(), ids=ATTEMPTS)
def test_every_other_way_up_is_refused_and_recorded_once(manager, admin, attempt):
    last = Event.objects.latest("id").id
    with pytest.raises(Forbidden, match="your role"):
        attempt(manager, admin)
    [event] = Event.objects.filter(id__gt=last)
    assert (event.kind, event.actor, event.token) == ("access.refused", "manager", manager.token_id)


@pytest.mark.parametrize(
    "leave",
    [
        lambda admin: accounts.delete(admin, "user", "admin"),
        lambda admin: accounts.save(admin, "user", "admin", {"role": "auditor"}),
        lambda admin: accounts.save(admin, "user", "admin", {"role": "admin", "active": False}),
    ],
)
def test_the_last_admin_stays(admin, leave):
    # Neither an agent nor a deactivated user can sign in, so they do not count.
    accounts.save(admin, "agent", "robot", {"role": "admin"})
    accounts.save(admin, "user", "second", {"role": "admin", "active": False})
    with pytest.raises(Conflict, match="last admin"):
        leave(admin)
    accounts.save(admin, "user", "second", {"role": "admin", "active": True})
    assert leave(admin)


@pytest.mark.parametrize("name", ["admin", "operator", "auditor"])
def test_built_in_roles_cannot_be_changed(admin, name):
    with pytest.raises(Conflict, match="built in"):
        roles.save(admin, name, {})
    with pytest.raises(Conflict, match="built in"):
        roles.delete(admin, name)
