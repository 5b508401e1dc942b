"""The site file's page applies only the change that it showed."""

import pytest

from appliance.egress import profiles, secrets
from appliance.site import sections
from tests.accounts import make_caller
from tests.console.support import sent_back, words

PAGE = "settings/file/"
WIDER = "profiles:\n  coding: {allow: [llm.corp.example, wiki.corp.example]}\n"


def apply(console, page, **edited):
    return console.post(PAGE, **sent_back(page) | edited, apply="")


def test_a_site_file_is_checked_and_then_applied(console):
    assert "Line 3" in words(console.post(PAGE, text="version: 1\n\nprofile: {}"))
    page = console.post(PAGE, text="profiles:\n  docs: {allow: [wiki.corp.example]}")
    assert "Created: profile docs" in words(page) and console.get("profiles/docs/").status_code == 404
    apply(console, page)
    assert b"wiki.corp.example" in console.get("settings/file/download/").getvalue()


def test_a_rule_added_since_the_check_is_erased_only_once_that_was_shown(console, coder, system):
    checked = console.post(PAGE, text=WIDER)
    profiles.add_rule(system, "coding", "deny", "hr.corp.example")
    again = apply(console, checked)
    assert again.status_code == 409 and "Nothing was applied" in words(again)
    assert "hr.corp.example</del>" in again.content.decode() and profiles.get(system, "coding").deny
    assert apply(console, again).status_code == 302 and not profiles.get(system, "coding").deny


def test_text_that_was_not_checked_is_not_applied(console, coder, system):
    edited = WIDER + "secrets:\n  llm-key: {send_to: [other.example]}\n"
    for page in (
        apply(console, console.post(PAGE, text=WIDER), text=edited),
        console.post(PAGE, text=edited, apply=""),
    ):
        assert "Nothing was applied" in words(page) and "value is void" in words(page)
        assert sent_back(page)["text"] == edited
    assert secrets.get(system, "llm-key").has_value and profiles.get(system, "coding").version == 1


@pytest.mark.parametrize("text", ["Clone ssh://git@host/app.git", "Default value: x"])
def test_a_refused_file_comes_back_as_it_was_typed(console, text):
    typed = f'profiles:\r\n  docs:\r\n    description: "{text}"\r\n    env: {{A: "{text}"}}\r\n    allow: ["*.com"]\r\n'
    page = console.post(PAGE, text=typed)
    assert "Line 5" in words(page) and sent_back(page)["text"] == typed and "[removed]" not in words(page)


def test_what_the_file_omits_is_listed(console, system):
    exported = console.get("settings/file/download/").getvalue().decode()
    assert "the site is like this already" in words(console.post(PAGE, text=exported))
    sections.save(system, "hosts", {"old.corp.example": "10.0.0.1"})
    make_caller("leaver", "auditor", "user")
    text = words(console.post(PAGE, text=exported))
    assert "hosts: old.corp.example" in text and "users: leaver" in text and "like this already" not in text


def test_warnings_show_before_and_after_applying(console):
    rule = "GIT-PUSH https://git.corp.example/app.git/refs/heads/main"
    page = console.post(PAGE, text=f"profiles:\n  docs:\n    deny: [{rule}]")
    assert "never match" in words(page)
    apply(console, page)
    assert "never match" in words(console.get("settings/"))
