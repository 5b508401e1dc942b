"""A form that cannot be taken as it is says why, keeps what was typed, and can be finished."""

from datetime import timedelta

import pytest
from django.utils import timezone

from appliance.access import accounts, roles
from appliance.egress import profiles, secrets
from appliance.sandboxes.models import ImageJob
from appliance.site import sections
from tests.accounts import LLM_KEY, make_caller
from tests.console.support import events, sent_back, words

VALUE = "sk-typed-in-a-form-1234"


@pytest.fixture
def spare(system, coder):
    """One of each kind, which nothing uses."""
    profiles.save(system, "spare", {})
    secrets.save(system, "spare", LLM_KEY, value=VALUE)
    roles.save(system, "spare", {})
    accounts.save(system, "agent", "spare", {"role": "coder"})
    accounts.save(system, "user", "spare-user", {"role": "coder"})


@pytest.mark.parametrize(
    "place", ["profiles/spare/", "secrets/spare/", "roles/spare/", "agents/spare/", "users/spare-user/"]
)
def test_what_was_deleted_meanwhile_is_created_again_only_when_asked(console, spare, place):
    opened = console.fields(f"{place}edit/") | {"description": "my typing"}
    console.post(f"{place}delete/", **console.fields(f"{place}delete/"))
    page = console.post(f"{place}edit/", **opened)
    assert page.status_code == 409 and "Somebody else deleted this" in words(page)
    assert console.get(place).status_code == console.get(f"{place}edit/").status_code == 404
    console.post(f"{place}edit/", **sent_back(page) | {"value": VALUE})
    assert "my typing" in words(console.get(place))


def test_another_object_under_the_same_name_is_not_overwritten_unseen(console, spare, system):
    opened = console.fields("roles/spare/edit/") | {"description": "mine"}
    roles.delete(system, "spare")
    roles.save(system, "spare", {"description": "theirs"})
    page = console.post("roles/spare/edit/", **opened)
    assert page.status_code == 409 and "description theirs mine" in words(page)
    console.post("roles/spare/edit/", **sent_back(page))
    assert roles.get(system, "spare").description == "mine"


@pytest.mark.parametrize(
    "address", ["secrets/spare/rotate/", "secrets/spare/edit/", "secrets/spare/delete/", "users/spare-user/deactivate/"]
)
def test_a_dialog_that_was_overtaken_says_so_and_works_the_second_time(console, spare, system, address):
    opened = console.fields(address)
    secrets.set_value(system, "spare", "sk-somebody-elses-value")
    accounts.save(system, "user", "spare-user", {"role": "auditor"})
    before = len(events("config.changed") + events("secret.set"))
    page = console.post(address, **opened | {"value": VALUE})
    assert page.status_code == 409 and "Somebody else changed this" in words(page) and VALUE not in words(page)
    assert ("value” again" in words(page).lower()) == address.endswith(("rotate/", "edit/"))
    assert len(events("config.changed") + events("secret.set")) == before
    assert console.post(address, **sent_back(page) | {"value": VALUE}).status_code == 302
    assert len(events("config.changed") + events("secret.set")) == before + 1


def test_an_optional_value_that_is_not_sent_back_is_asked_for_again(console, spare):
    fields = console.fields("secrets/spare/edit/") | {"value": VALUE, "env": "not a name"}
    assert "Fill in “Value” again" in words(console.post("secrets/spare/edit/", **fields))


def test_the_difference_shown_leaves_out_what_the_form_does_not_edit(console, system):
    make_caller("colleague", "auditor", "user")
    opened = console.fields("users/colleague/edit/")
    accounts.save(system, "user", "colleague", {"role": "operator"})
    page = console.post("users/colleague/edit/", **opened)
    assert [one.field for one in page.context["form"].overtaken] == ["role"]


def test_a_choice_that_was_deleted_meanwhile_is_named(console, spare, system):
    opened = console.fields("roles/coder/edit/") | {"profiles": ["coding", "spare"]}
    profiles.delete(system, "spare")
    assert '"spare" is not on offer' in words(console.post("roles/coder/edit/", **opened))


@pytest.mark.parametrize(
    ("section", "typed", "missing", "value"),
    [
        ("mirrors", {"pip_allow": "files.corp.example"}, "pip_url", "https://m.example/simple/"),
        ("mirrors", {"npm_secret": "llm-key"}, "npm_url", "https://m.example/node/"),
        ("mirrors", {"apt_suites": "trixie"}, "apt_url", "https://m.example/debian/"),
        ("siem", {"port": "6515"}, "host", "siem.corp.example"),
    ],
)
def test_details_with_no_address_are_kept_and_emptying_the_address_alone_removes_them(
    console, coder, section, typed, missing, value
):
    address = f"settings/{section}/"
    page = console.post(address, **console.fields(address) | typed)
    assert list(page.context["form"].errors) == [missing] and typed.items() <= sent_back(page).items()
    console.post(address, **sent_back(page) | {missing: value})
    assert next(iter(typed.values())) in str(sections.read(section))
    console.post(address, **console.fields(address) | {missing: ""})
    assert sections.read(section) == {}


def test_a_headers_name_is_not_dropped_for_a_bearer_token(console, system):
    fields = {"name": "key", "value": VALUE, "send_to": "api.corp.example", "auth_name": "X-Api-Key", "version": 0}
    page = console.post("secrets/_new/", **fields, scheme="bearer")
    assert "no username or header" in page.context["form"].errors["auth_name"][0]
    console.post("secrets/_new/", **sent_back(page) | {"scheme": "header", "value": VALUE})
    assert secrets.get(system, "key").auth.lower() == "header:x-api-key"
    console.post("secrets/key/edit/", **console.fields("secrets/key/edit/") | {"scheme": "bearer", "value": VALUE})
    assert secrets.get(system, "key").auth == "bearer"


@pytest.mark.parametrize("between", [" ", "\t", ": ", " : ", ":", "=", " = "])
@pytest.mark.parametrize("address", ["127.0.0.1", "fd00::1", "::1"])
def test_hosts_take_every_usual_separator(console, between, address):
    typed = f"\r\n api.corp.example{between}{address} \r\n"
    console.post("settings/hosts/", **console.fields("settings/hosts/") | {"hosts": typed})
    assert sections.read("hosts") == {"api.corp.example": address}


def test_an_import_is_under_way_only_until_it_fails(console, base_image):
    console.client.post("/console/images/_upload/?name=tool", b"no archive", "application/octet-stream")
    first = console.get("images/")
    assert "The image tool is being imported" in words(first)
    # Only the live region changes without a reload, so nothing outside it may say how the import stands.
    assert "being imported" not in first.content.decode().partition('id="images"')[0]
    ImageJob.objects.update(state="failed", error="not an archive", ended_at=timezone.now())
    text = words(console.get("images/"))
    assert "tool could not be made. Not an archive." in text and "being imported" not in text
    ImageJob.objects.update(ended_at=timezone.now() - timedelta(days=1))
    assert "could not be made" not in words(console.get("images/"))
