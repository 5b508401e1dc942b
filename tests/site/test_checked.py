"""Only the change that a check showed is applied, and the result says what stays and what looks wrong."""

import pytest

from appliance.access import accounts
from appliance.audit import chain
from appliance.egress import grants, profiles, secrets
from appliance.errors import Invalid
from appliance.site import sections
from appliance.site.apply import Stale, apply
from appliance.site.export import export
from tests.accounts import make_caller

NEVER = "GIT-PUSH https://git.corp.example/app.git/refs/heads/main"


@pytest.fixture
def file(admin, coder):
    return export(admin).encode() + b"\nhosts: {a.example: 10.0.0.1}\n"


def test_a_rule_that_was_added_after_the_check_is_not_erased(admin, file):
    token = apply(admin, file, check=True).token
    profiles.add_rule(admin, "coding", "deny", "late.example")
    before = export(admin), chain.head()
    with pytest.raises(Stale):
        apply(admin, file, token=token)
    assert (export(admin), chain.head()) == before


def test_text_that_was_edited_after_the_check_voids_no_secret(admin, file):
    token = apply(admin, file, check=True).token
    with pytest.raises(Stale):
        apply(admin, file.replace(b"llm.corp", b"other.corp"), token=token)
    assert secrets.get(admin, "llm-key").has_value


def test_a_value_that_was_set_after_the_check_is_not_voided_unseen(admin, gateway_keys):
    apply(admin, b"secrets: {key: {send_to: a.example}}")
    moved = b"secrets: {key: {send_to: b.example}}"
    token = apply(admin, moved, check=True).token
    secrets.set_value(admin, "key", "sk-5f1c9a7e")
    with pytest.raises(Stale):
        apply(admin, moved, token=token)


def test_a_token_outlasts_what_does_not_alter_the_change(admin, file):
    token = apply(admin, file, check=True).token
    profiles.save(admin, "unrelated", {})
    apply(admin, file + b"# A comment.\n", token=token)
    assert grants.hosts() == {"a.example": "10.0.0.1"}


def test_the_api_takes_the_token_and_no_other(api, admin, file):
    token = api(admin).post("site/apply/", file, check="true").json()["check_token"]
    for wrong in ("", token[::-1]):
        assert api(admin).post("site/apply/", file, check_token=wrong).status_code == 409
    assert grants.hosts() == {}
    assert api(admin).post("site/apply/", file, check_token=token).json()["applied"]


def test_what_stays_although_the_file_omits_it_is_listed(admin, coder):
    accounts.save(admin, "user", "ann", {"role": "auditor"})
    sections.save(admin, "hosts", {"a.example": "10.0.0.1", "b.example": "10.0.0.2"})
    sections.save(admin, "retention", {"output_days": 3})
    whole = export(admin)
    assert apply(admin, whole.encode(), check=True).omitted == {}

    cut = whole.replace("  b.example: 10.0.0.2\n", "").replace("  ann:\n    role: auditor\n", "")
    outcome = apply(admin, cut.replace("a.example", "A.Example.").replace("  output_days: 3\n", "").encode())
    assert not any(outcome)
    assert outcome.omitted == {"hosts": ["b.example"], "retention": ["output_days"], "users": ["ann"]}


def test_it_lists_only_what_the_caller_may_see(coder):
    editor = make_caller("editor", {"permissions": ["profiles.manage"]})
    assert apply(editor, b"profiles: {a: }", check=True).omitted == {"profiles": ["coding"]}


def test_warnings_have_their_lines_and_stay_while_their_cause_does(admin):
    file = f"roles:\n  r:\n    images: [bsae, tools]\nprofiles:\n  p:\n    deny:\n      - {NEVER}\n".encode()
    for _ in range(2):
        typo, unbuilt, never = map(str, apply(admin, file).warnings)
        assert typo.startswith("line 3: roles.r.images[0]: ")
        assert typo.endswith('did you mean "base"?')
        assert 'until it is built or imported: there is no image "tools"' in unbuilt
        assert never.startswith("line 7: profiles.p.deny[0]: ")
        assert "can never match" in never
    assert len(grants.profile("p").compiled.deny) == 1


def test_saving_one_profile_warns_too(api, admin):
    saved = api(admin).put("profiles/p/", {"deny": ["a.example", NEVER]}).json()
    assert [warning[:8] for warning in saved["warnings"]] == ["deny[1]:"]
    assert api(admin).put("profiles/p/", saved).status_code == 200
    assert profiles.add_rule(admin, "p", "deny", "b.example").warnings == ()
    assert "can never match" in str(profiles.add_rule(admin, "p", "mute", NEVER).warnings[0])


def test_a_host_may_be_typed_with_the_colon_that_the_error_shows(admin):
    assert sections.save(admin, "hosts", {"api.corp.example:": "127.0.0.1"}).after == {"api.corp.example": "127.0.0.1"}
    with pytest.raises(Invalid, match="one exact name and then its address"):
        sections.save(admin, "hosts", {"fd00::": "127.0.0.1"})
