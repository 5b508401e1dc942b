"""Editing: errors in their place, nothing typed is lost, and nobody is overwritten unawares."""

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

from appliance.access import roles
from appliance.access.authentication import authenticate
from appliance.egress import inbox, profiles, secrets
from appliance.errors import Unauthenticated
from appliance.sandboxes.models import Sandbox
from appliance.site import sections
from tests.accounts import CODER, CODING
from tests.console.support import events, request_by, words, work_of
from tests.upstreams import Authority

VALUE = "sk-typed-in-a-form"
EDITORS = [
    *("profiles/coding/edit/", "secrets/llm-key/edit/", "roles/coder/edit/", "agents/ci-bot/edit/"),
    *(f"settings/{name}/" for name in ("hosts", "proxy", "mirrors", "retention", "siem", "sign-in")),
]


def test_a_bad_rule_is_reported_at_its_line_and_the_text_is_kept(console):
    typed = "wiki.corp.example\r\n\r\nFETCH git.corp.example\r\n*.com"
    page = console.post("profiles/_new/", name="docs", allow=typed, env="A=1\nB", version=0)
    assert typed in page.content.decode() and "Line 2: write it like NAME=value" in words(page)
    page = console.post("profiles/_new/", name="docs", allow=typed, version=0)
    assert [error.line.number for error in page.context["form"].errors["allow"].as_data()] == [3, 4]
    assert not events("config.changed")[-1].subject.startswith("profile")


def test_a_change_of_rules_is_replayed_before_it_is_saved(console, agent, system):
    task, address = work_of(agent, profile="coding"), "profiles/coding/edit/"
    request_by(task, "llm.corp.example", path="/v1/chat")
    request_by(task, "wiki.corp.example", "denied")
    fields = console.fields(address) | {"allow": "wiki.corp.example"}
    review = console.post(address, **fields)
    assert "1 that the saved rules allow would be denied, and 1 that they deny would be allowed" in words(review)

    fields["reviewed"] = review.context["form"]["reviewed"].value()
    assert "Review before saving" in words(console.post(address, **fields | {"allow": "https://*"}))
    assert profiles.get(system, "coding").version == 1
    console.post(address, **fields)
    assert profiles.get(system, "coding").allow == ["https://wiki.corp.example"]


def test_a_profiles_page_marks_unused_rules_and_tests_urls(console, agent, system):
    profiles.add_rule(system, "coding", "allow", "idle.corp.example")
    request_by(work_of(agent, profile="coding"), "llm.corp.example", rule="https://llm.corp.example/v1")
    text = words(console.get("profiles/coding/"))
    assert "https://idle.corp.example unused" in text and "/v1 unused" not in text and "Role coder" in text

    asked = {"method": "GET", "url": "https://llm.corp.example/v1/models"}
    assert "secret llm-key goes with it" in words(console.post("profiles/coding/test/", **asked))
    assert "Denied" in words(console.post("profiles/coding/test/", **asked, version=2, allow="other.example"))
    assert "Line 1" in words(console.post("profiles/_new/test/", **asked, version=0, allow="*.com"))


@pytest.mark.parametrize("address", EDITORS)
def test_saving_an_untouched_form_changes_nothing(console, agent, system, address):
    awkward = {"SPACED": " a ", "LINES": "a\nb", "QUOTED": '"a"', "EQUAL": "a=b", "EMPTY": ""}
    profiles.save(system, "coding", {**CODING, "include": ["none"], "env": awkward, "stop_after_denials": 3})
    defaults = {"profile": "coding", "secrets": ["llm-key"], "timeout": 60}
    role = {"profiles": ["coding", "none"], "secrets": ["*"], "defaults": defaults, "limits": {"queued": 0}}
    roles.save(system, "coder", CODER | role)
    key = "-----BEGIN PGP PUBLIC KEY BLOCK-----\n\nabc\n"
    apt = {"url": "http://m.example/d/", "suites": ["a", "b"], "allow": ["f.example"], "signed_by": key}
    sections.save(system, "mirrors", {"apt": apt, "pip": {"url": "https://m.example/p/", "secret": "llm-key"}})
    sections.save(system, "hosts", {"a.example": "10.0.0.1", "b.example": "fd00::1"})
    sections.save(system, "siem", {"host": "siem.example", "tls": False})
    before = len(events("config.changed"))
    assert console.post(address, **console.fields(address)).status_code == 302
    assert len(events("config.changed")) == before


@pytest.mark.parametrize(
    ("address", "field", "theirs", "mine"),
    [
        *((address, "description", "theirs", "mine") for address in EDITORS[1:4]),
        ("settings/retention/", "output_days", "11", "22"),
    ],
)
def test_the_second_of_two_editors_is_told_before_overwriting(console, agent, address, field, theirs, mine):
    opened = console.fields(address)
    console.post(address, **opened | {field: theirs})
    page = console.post(address, **opened | {field: mine})
    assert page.status_code == 409 and page.context["form"][field].value() == mine
    assert f"{field} {theirs} {mine}" in words(page)
    assert str(console.fields(address)[field]) == theirs

    console.post(address, **opened | {field: mine, "version": page.context["form"]["version"].value()})
    assert str(console.fields(address)[field]) == mine


def test_a_rule_allowed_from_the_inbox_is_not_lost_to_an_open_editor(console, agent, admin):
    opened = console.fields("profiles/coding/edit/")
    request_by(work_of(agent, profile="coding"), "wiki.corp.example", "denied")
    console.post(f"denials/{inbox.groups(admin)[0].id}/allow/", rule="wiki.corp.example")
    assert console.post("profiles/coding/edit/", **opened | {"deny": "x.example"}).status_code == 409
    assert "https://wiki.corp.example" in profiles.get(admin, "coding").allow


def test_creating_never_replaces(console, coder):
    page = console.post("profiles/_new/", name="coding", version=1)
    assert "already exists" in page.context["form"].errors["name"][0]


def test_a_secrets_value_is_never_sent_back(console, system):
    fields = {"name": "key", "value": VALUE, "scheme": "bearer", "version": 0}
    replies = [console.post("secrets/_new/", **fields, send_to="not a rule")]
    assert "not a rule" in replies[0].content.decode()
    console.post("secrets/_new/", **fields, send_to="api.corp.example")
    replies.append(console.post("secrets/key/rotate/", value=f"{VALUE}\x01", version=2))
    assert replies[-1].context["form"].errors
    assert console.post("secrets/key/rotate/", value=VALUE, version=2).status_code == 302
    replies += [console.get(address) for address in ("secrets/", "secrets/key/", "secrets/key/edit/", "audit/")]
    assert not any(VALUE in reply.content.decode() for reply in replies)
    assert [event.detail["action"] for event in events("secret.set")] == ["set", "rotated"]


@pytest.mark.parametrize(
    ("address", "field", "typed"),
    [
        ("settings/file/", "text", f"secrets:\n  key: {{value: {VALUE}}}\nhosts: {{kept.example: 10.0.0.1}}"),
        ("settings/file/", "text", f"hosts: {{kept.example: 10.0.0.1}}\nsecrets:\n  key: {VALUE}"),
        ("settings/trusted-cas/", "pem", f"kept.example\n-----BEGIN PRIVATE KEY-----\n{VALUE}"),
        ("settings/mirrors/", "pip_url", f"https://me:{VALUE}@kept.example/"),
    ],
)
def test_a_credential_typed_where_none_belongs_is_not_sent_back(console, address, field, typed):
    page = console.post(address, **console.fields(address) | {"name": "corp", field: typed}).content.decode()
    assert VALUE not in page and "kept.example" in page and "looked like a credential" in page


def test_redirecting_a_secret_takes_its_value_again(console, coder, system):
    fields = console.fields("secrets/llm-key/edit/") | {"send_to": "other.example"}
    assert "Enter the value again" in words(console.post("secrets/llm-key/edit/", **fields))
    kept = secrets.get(system, "llm-key")
    assert kept.has_value and kept.send_to == ["https://llm.corp.example/v1"]


def test_an_agents_token_is_shown_once_and_can_be_revoked(console, coder):
    page = console.post("agents/_new/", name="bot", role="coder", version=0)
    text, token = page.context["text"], page.context["token"]
    assert f"export FUMEHOOD_TOKEN={text}" in words(page) and authenticate(text).name == "bot"
    assert text not in console.get("agents/bot/").content.decode()
    console.post(f"account/tokens/{token.id}/revoke/")
    with pytest.raises(Unauthenticated):
        authenticate(text)


def test_destructive_actions_say_what_they_affect_and_wait_for_a_post(console, agent):
    task, before = work_of(agent, profile="coding"), len(events("config.changed"))
    assert f'Role "coder"Task {task.id}' in words(console.get("profiles/coding/delete/"))
    assert "1 unfinished task or sandbox will be stopped" in words(console.get("agents/ci-bot/delete/"))
    assert "belongs to ci-bot" in words(console.get(f"tasks/{task.id}/cancel/"))
    assert console.post("profiles/coding/delete/", version=1).status_code == 409
    assert "last admin" in words(console.post("users/admin/deactivate/", version=1))
    assert len(events("config.changed")) == before
    console.post("agents/ci-bot/delete/", version=1)
    assert "ci-bot" in words(console.get(f"tasks/{task.id}/"))


def test_the_inbox_mutes_and_dismisses(console, agent, admin):
    task = work_of(agent, profile="coding")
    for host in ("noise.example", "once.example"):
        request_by(task, host, "denied")
    once, noise = inbox.groups(admin)
    assert console.post(f"denials/{noise.id}/mute/", rule="not a rule").context["form"].errors["rule"]
    console.post(f"denials/{noise.id}/mute/", **console.fields(f"denials/{noise.id}/mute/"))
    console.post(f"denials/{once.id}/dismiss/")
    assert profiles.get(admin, "coding").mute and "The inbox is empty" in words(console.get("denials/"))
    assert "dealt with it already" in words(console.post(f"denials/{once.id}/dismiss/"))


def test_the_task_form_submits_all_that_it_asks_for(console, coder, base_image):
    fields = {"command": "a\r\nb", "profile": "coding", "image": "base", "secrets": ["llm-key"], "root": "on"}
    fields |= {"env": "A=1", "artifacts": "out/**", "timeout": 5}
    assert "Line 2" in words(console.post("tasks/_new/", **fields | {"env": "A=1\nOPENAI_API_KEY=x"}))
    console.post("tasks/_new/", **fields, attached=[SimpleUploadedFile("in.txt", b"data")])
    task = Sandbox.objects.get()
    assert (task.command, task.env, task.secrets) == (["sh", "-c", "a\nb"], {"A": "1"}, ["llm-key"])
    assert (task.timeout, task.root, task.artifact_globs) == (5, True, ["out/**"])
    assert [(file.path, file.upload.path.read_bytes()) for file in task.inputs.all()] == [("in.txt", b"data")]
    assert console.fields(f"tasks/_new/?like={task.id}")["command"] == "a\nb"


def test_settings_report_faults_in_place_and_save(console, system):
    hosts = console.fields("settings/hosts/")
    assert "Line 2" in words(console.post("settings/hosts/", **hosts | {"hosts": "a.example 10.0.0.1\nb.example x"}))
    mirrors = console.fields("settings/mirrors/") | {"npm_url": "ftp://m.example"}
    assert list(console.post("settings/mirrors/", **mirrors).context["form"].errors) == ["npm_url"]
    assert list(console.post("settings/trusted-cas/", name="corp", pem="no").context["form"].errors) == ["pem"]
    console.post("settings/trusted-cas/", name="corp", pem=Authority("Corp Root").pem)
    assert "CN=Corp Root" in words(console.get("settings/trusted-cas/"))
    console.post("settings/trusted-cas/corp/remove/")
    assert sections.read("trusted_cas") == {}


def test_a_lockdown_shows_on_every_page_until_it_is_lifted(console):
    console.post("settings/lockdown/", why="drill")
    assert "Lockdown: all egress is denied" in words(console.get("roles/"))
    console.post("settings/lockdown/lift/")
    assert "Lockdown" not in words(console.get("roles/"))
