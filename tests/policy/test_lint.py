"""Rules that are valid but cannot do what they seem to, and methods that are not well known."""

import pytest

from appliance.errors import Invalid
from appliance.policy import compile_profile, decide, parse_rule, request_from_url, rule_warnings, url_notes

GIT = "https://git.corp.example"
INSIDE = ["app.git/refs/heads/main", "app.git/main", "app.git@main", "app/refs/tags/v1", "team/app/-/tree/main"]


@pytest.mark.parametrize("path", INSIDE)
def test_a_git_rule_for_a_branch_is_accepted_with_a_warning_and_explained_as_it_acts(path):
    rule = f"GIT-PUSH {GIT}/{path}"
    profile = compile_profile([GIT], [rule])

    [warning] = rule_warnings(rule, "deny")

    assert "can never match" in warning
    assert decide(profile, request_from_url(f"{GIT}/{path}", "GIT-PUSH")).allowed
    assert "names no branch" in url_notes(f"{GIT}/{path}", "git-push")[0]


@pytest.mark.parametrize("path", ["", "team", "app.git", "app.git/", "app.git/info/refs", "app.git/git-receive-pack"])
def test_a_git_rule_that_stops_a_push_gets_no_warning(path):
    rule = f"GIT-PUSH {GIT}/{path}"

    assert rule_warnings(rule, "deny") == url_notes(f"{GIT}/{path}", "GIT-PUSH") == []
    assert not decide(compile_profile([GIT], [rule]), request_from_url(f"{GIT}/{path}", "GIT-PUSH")).allowed


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (f"{GIT}/app.git/refs/heads/main", "never match a fetch or a push"),
        ("DELETE api.corp.example/users/{id}", "no variables"),
        ("DELETE api.corp.example/users/:id/keys", "no variables"),
        ("LIST vault.corp.example", "not a well-known method"),
    ],
)
def test_other_rules_that_mislead(rule, words):
    [warning] = rule_warnings(rule, "deny")

    assert words in warning


@pytest.mark.parametrize("rule", [f"POST {GIT}/app.git/info/lfs", "GET npm.example/left-pad/-/x.tgz", "not a rule"])
def test_ordinary_and_invalid_rules_get_no_warning(rule):
    assert rule_warnings(rule) == []


def test_a_rule_can_name_any_method_in_capitals():
    assert parse_rule("SCAN,LIST,get vault.corp.example").text == "GET,LIST,SCAN https://vault.corp.example"


@pytest.mark.parametrize("word", ["GIT-PSUH", "GIT-CLONE", "PSOT", "GTE", "DELET", "ALL", "DENY", "list", "CONNECT"])
def test_a_slip_is_not_taken_for_a_method(word):
    with pytest.raises(Invalid, match="is not a method"):
        parse_rule(f"{word} git.corp.example", "deny")


@pytest.mark.parametrize("rule", ["https://me:hunter2@host.example/a", "GET me:hunter2@host.example", "me:hunter2@a"])
def test_a_refusal_does_not_repeat_a_password(rule):
    with pytest.raises(Invalid, match="user name or password") as refusal:
        parse_rule(rule)

    assert "hunter2" not in str(refusal.value)
