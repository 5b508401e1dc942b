"""Requests stay within the role, and are refused rather than trimmed."""

import pytest

from appliance.access import accounts, bounds, roles
from appliance.access.models import Account
from appliance.errors import Forbidden
from tests.accounts import CODER, make_caller

HOST = {"vcpus": 8, "memory_mib": 4096, "disk_mib": 8192}


def test_omitted_fields_come_from_the_stated_defaults(agent):
    assert bounds.resolve(agent, {"command": ["true"], "profile": None}, HOST) == {
        "command": ["true"],
        "profile": "none",
        "secrets": [],
        "image": "base",
        "vcpus": 1,
        "memory_mib": 512,
        "disk_mib": 2048,
        "timeout": 600,
    }


def test_the_roles_defaults_and_lower_limits_come_first(coder):
    defaults = {"profile": "coding", "secrets": ["llm-key"], "vcpus": 2}
    caller = make_caller("small", {**CODER, "defaults": defaults, "limits": {"timeout": 60}})
    resolved = bounds.resolve(caller, {}, {"memory_mib": 256})
    assert resolved == {**defaults, "image": "base", "timeout": 60, "memory_mib": 256, "disk_mib": 2048}
    assert bounds.resolve(caller, {"secrets": []}, HOST)["secrets"] == []


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("profile", "public", 'profile "public" is outside role "coder"; it may use: none, coding'),
        ("profile", "codign", 'did you mean "coding"'),
        ("profile", "*", "is outside role"),
        ("secrets", ["llm-key", "root-key"], 'secret "root-key" is outside role "coder"; it may use: llm-key'),
        ("image", "other", 'image "other" is outside role'),
        ("vcpus", 3, 'vcpus 3 is over the limit of role "coder", which is 2'),
        ("memory_mib", 1025, "which is 1024"),
        ("timeout", 3601, "which is 3600"),
        ("disk_mib", 8193, "over the limit of this host, which is 8192"),
    ],
)
def test_a_request_beyond_the_role_is_refused_by_name(agent, field, value, message):
    with pytest.raises(Forbidden, match=message) as caught:
        bounds.resolve(agent, {field: value}, HOST)
    assert caught.value.faults[0].field == field


def test_a_request_at_the_limit_passes_untouched(agent):
    asked = {"vcpus": 2, "memory_mib": 1024, "timeout": 3600, "disk_mib": 8192}
    assert asked.items() <= bounds.resolve(agent, asked, HOST).items()


def test_running_work_loses_its_right_when_the_role_or_the_owner_changes(admin, agent):
    def why():
        return bounds.why_not(Account.objects.filter(name="ci-bot").first(), "coding", ["llm-key"], "base")

    assert why() == ""
    for field, words in [("profiles", 'profile "coding"'), ("secrets", 'secret "llm-key"'), ("images", 'image "base"')]:
        roles.save(admin, "coder", {**CODER, field: []})
        assert why().startswith(words)
    roles.save(admin, "coder", CODER)
    accounts.suspend(admin, "ci-bot")
    assert why() == 'agent "ci-bot" is suspended'
    accounts.delete(admin, "agent", "ci-bot")
    assert why() == "its owner was deleted"
