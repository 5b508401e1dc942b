"""Finding work, and the limits that are in force."""

import pytest

from appliance.sandboxes import host, lifecycle, submission
from appliance.sandboxes.models import Sandbox
from tests.accounts import CODER, make_caller
from tests.sandboxes.support import running

pytestmark = pytest.mark.django_db


@pytest.fixture
def find(api, agent, other_agent, auditor):
    made = {
        "tests": submission.submit(
            agent, {"command": ["pytest", "-k", "CAFÉ"], "labels": {"ticket": "104", "0": "a=b"}}
        ),
        "build": submission.submit(agent, {"command": ["sh", "-c", 'echo "100%"\nmake'], "labels": {"ticket": "1042"}}),
        "other": submission.submit(other_agent, {"command": ["pytest"], "profile": "coding", "labels": {"draft": ""}}),
    }
    Sandbox.objects.filter(pk=made["build"].pk).update(id="abcdef0123456789abcd")
    names = {Sandbox.objects.get(pk=task.pk).id: name for name, task in made.items()}
    return lambda who=auditor, **query: {names[one["id"]] for one in api(who).get("tasks/", **query).json()["results"]}


def test_words_find_commands_labels_names_and_ids(find, agent):
    expected = {
        "PyTest": {"tests", "other"},
        "  pytest   café ": {"tests"},
        '"100%"': {"build"},
        "%": {"build"},
        "py_est": set(),
        "nmake": set(),
        "ticket=104": {"tests", "build"},
        "Other-": {"other"},
        "codi": {"other"},
        "ABCDEF01": {"build"},
        "cdef0123": set(),
    }
    assert {text: find(q=text) for text in expected} == expected
    assert find(agent, q="pytest") == {"tests"}


def test_labels_match_exactly(find):
    expected = {
        ("ticket",): {"tests", "build"},
        ("ticket=104",): {"tests"},
        ("ticket", "0=a=b"): {"tests"},
        ("ticket", "draft"): set(),
        ("draft=",): {"other"},
        ("ticket=",): set(),
        ("tick",): set(),
        ("Ticket",): set(),
    }
    assert {labels: find(label=labels) for labels in expected} == expected


def test_copies_are_found_like_their_parent(api, agent):
    running(agent)
    lifecycle.fork(agent, running(agent, labels={"job": "eval"}).id, 2)
    assert len(api(agent).get("sandboxes/", label="job=eval", q="eval").json()["results"]) == 3


def test_a_search_past_its_limit_is_refused_by_name(api, agent):
    assert api(agent).get("tasks/", q="a " * 101).json()["errors"][0]["field"] == "q"
    assert api(agent).get("tasks/", q="a " * 100, label=["x"] * 64).status_code == 200


def test_the_limits_and_defaults_in_force_are_those_that_a_request_gets(coder, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_MAX_DISK_MIB", "1024")
    limits = {"memory_mib": 256, "disk_mib": 9999, "requests_per_minute": 50}
    caller = make_caller("small", CODER | {"limits": limits, "defaults": {"timeout": 30, "profile": "coding"}})
    in_force, task = host.in_force(caller.role), submission.submit(caller, {"command": ["true"]})
    assert in_force.limits.items() >= {**limits, "disk_mib": 1024, "queued": 1000}.items()
    assert in_force.defaults == {name: getattr(task, name) for name in in_force.defaults}
    assert (task.memory_mib, task.disk_mib, task.timeout, task.profile) == (256, 1024, 30, "coding")
