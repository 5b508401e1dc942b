"""`secrets.manage:NAME` sets the value of that secret and does nothing else."""

import pytest

from appliance.access import accounts, roles, tokens
from appliance.access.models import Role
from appliance.egress import secrets
from appliance.egress.models import Secret
from appliance.errors import Conflict, Forbidden, Invalid
from appliance.site.apply import apply
from tests.accounts import LLM_KEY, make_caller
from tests.console.support import Console, events, words

ONE, OTHER = "secrets.manage:llm-key", "secrets.manage:llm-key-2"
VALUE = "sk-rotated-93b0c4d1"


@pytest.fixture(autouse=True)
def second_secret(coder, system):
    secrets.save(system, "llm-key-2", {"send_to": ["other.example"]}, value="sk-other-1e5d77a0")


@pytest.fixture
def rotator(second_secret):
    return make_caller("rotator", {"permissions": [ONE]}, "user")


def stored():
    return list(Secret.objects.order_by("name").values())


def test_the_api_sets_the_value_and_records_who_did(api, rotator):
    (old, other), reply = stored(), api(rotator).put("secrets/llm-key/value/", {"value": VALUE})
    assert (reply.status_code, reply.json()["value_set_by"]) == (200, "rotator")
    assert stored()[0]["sealed"] != old["sealed"] and stored()[1] == other
    assert (events("secret.set")[-1].actor, events("secret.set")[-1].subject) == ("rotator", "secret:llm-key")


@pytest.mark.parametrize("name", ["llm-key-2", "llm", "LLM-KEY", "absent", "<name>"])
def test_any_other_name_gets_one_answer_whether_or_not_it_exists(api, rotator, name):
    before, reply = stored(), api(rotator).put(f"secrets/{name}/value/", {"value": VALUE})
    assert reply.status_code == 403 and "may set only these secrets: llm-key" in reply.content.decode()
    assert stored() == before and [event.actor for event in events("access.refused")] == ["rotator"]


@pytest.mark.parametrize(
    ("method", "route", "body"),
    [
        ("PUT", "secrets/llm-key/", {**LLM_KEY, "value": VALUE}),
        ("PATCH", "secrets/llm-key/", {"send_to": ["elsewhere.example"]}),
        ("DELETE", "secrets/llm-key/", None),
        ("POST", "secrets/", {"name": "new", **LLM_KEY}),
        ("POST", "site/apply/", {"secrets": {"llm-key": {"send_to": ["elsewhere.example"]}}}),
        ("POST", "tasks/", {"command": ["true"], "secrets": ["llm-key"]}),
        ("GET", "roles/", None),
    ],
)
def test_it_does_nothing_else_with_its_own_secret(api, rotator, method, route, body):
    before = stored()
    assert api(rotator).request(method, route, body).status_code == 403
    assert stored() == before


def test_it_sees_only_its_own_secret_unless_it_may_view_the_configuration(api, rotator):
    def listed(caller):
        return [secret["name"] for secret in api(caller).get("secrets/").json()["results"]]

    assert listed(rotator) == ["llm-key"]
    assert api(rotator).get("secrets/llm-key-2/").status_code == 404
    viewer = make_caller("viewer", {"permissions": [ONE, "config.view"]})
    assert listed(viewer) == ["llm-key", "llm-key-2"]
    assert api(viewer).put("secrets/llm-key-2/value/", {"value": VALUE}).status_code == 403


def test_the_console_offers_and_allows_only_that_rotation(rotator):
    console = Console(rotator)
    assert "llm-key" in words(console.get("secrets/")) and "llm-key-2" not in words(console.get("secrets/"))
    page = console.get("secrets/llm-key/").content.decode()
    assert "llm-key/rotate/" in page and "llm-key/edit/" not in page and "llm-key/delete/" not in page

    before = stored()
    for address in ("llm-key-2/rotate/", "llm-key/edit/", "llm-key/delete/", "_new/"):
        assert console.get(f"secrets/{address}").status_code == 403
        assert console.post(f"secrets/{address}", value=VALUE, version=2).status_code == 403
    assert stored() == before and events("access.refused")

    console.post("secrets/llm-key/rotate/", **console.fields("secrets/llm-key/rotate/"), value=VALUE)
    assert [secret["value_set_by"] for secret in stored()] == ["rotator", "system"]


def test_a_secret_that_it_may_only_view_has_no_button_and_no_form():
    console = Console(make_caller("viewer", {"permissions": [ONE, "config.view"]}, "user"))
    page = console.get("secrets/llm-key-2/")
    assert page.status_code == 200 and b"/rotate/" not in page.content
    assert console.get("secrets/llm-key-2/rotate/").status_code == 403


def test_the_role_form_gives_it_and_keeps_it(admin):
    console = Console(admin)
    console.post("roles/_new/", name="rotator", managed_secrets=["llm-key"], version=0)
    assert Role.objects.get(name="rotator").permissions == [ONE]
    console.post("roles/rotator/edit/", **console.fields("roles/rotator/edit/") | {"description": "edited"})
    assert Role.objects.get(name="rotator", description="edited").permissions == [ONE]
    assert "Set the value of the secret llm-key" in words(console.get("roles/rotator/"))


@pytest.mark.parametrize("wider", [OTHER, "secrets.manage"])
def test_its_holder_can_hand_on_that_secret_and_no_more(wider):
    manager = make_caller("manager", {"permissions": ["access.manage", ONE]}, "user")
    make_caller("stronger", {"permissions": [wider]})
    for attempt in (
        lambda: roles.save(manager, "new", {"permissions": [wider]}),
        lambda: roles.save(manager, "manager-role", {"permissions": ["access.manage", wider]}),
        lambda: accounts.save(manager, "agent", "bot", {"role": "stronger-role"}),
        lambda: tokens.create(manager, "stronger"),
    ):
        with pytest.raises(Forbidden, match=f"gives the permission {wider},"):
            attempt()
    with pytest.raises(Forbidden, match='secret "llm-key"'):
        roles.save(manager, "new", {"secrets": ["llm-key"]})
    apply(manager, f'roles: {{new: {{permissions: ["{ONE}"]}}}}\nagents: {{bot: {{role: new}}}}'.encode())
    assert Role.objects.get(accounts__name="bot").permissions == [ONE]


def test_existing_roles_can_do_what_they_could(api, agent, auditor):
    whole = make_caller("whole", {"permissions": ["secrets.manage", "access.manage"], "secrets": []}, "user")
    for caller, status in ((whole, 200), (agent, 403), (auditor, 403)):
        for name in ("llm-key", "llm-key-2"):
            assert api(caller).put(f"secrets/{name}/value/", {"value": VALUE}).status_code == status
    assert api(whole).put("secrets/absent/value/", {"value": VALUE}).status_code == 404
    assert roles.save(whole, "narrower", {"permissions": [ONE]})


@pytest.mark.parametrize(
    ("permissions", "said"),
    [
        (["secrets.manage:llm-kye"], "llm-key"),
        (["secrets.manage: llm-key"], "no space"),
        (["secrets.manage:*"], "the name of one secret"),
        (["secrets.manage:<name>"], "the name of one secret"),
        (["secrets.manage", ONE], "would limit nothing"),
    ],
)
def test_a_permission_that_names_no_one_secret_is_refused(admin, permissions, said):
    with pytest.raises(Invalid, match=said):
        roles.save(admin, "new", {"permissions": permissions})


def test_the_secret_cannot_be_deleted_so_that_a_namesake_would_inherit_the_role(admin):
    roles.save(admin, "rotator", {"permissions": [OTHER]})
    with pytest.raises(Conflict, match='role "rotator"'):
        secrets.delete(admin, "llm-key-2")
