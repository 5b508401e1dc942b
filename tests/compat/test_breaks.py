"""The comparison notices each kind of break, made here in a copy of the first release's record, and nothing else."""

import json

import pytest

from tests.compat.breaks import SITE_FILE, breaks, takes_every_call
from tests.compat.releases import RECORDS
from tests.compat.schemas import Comparison

WHOLE = json.loads((RECORDS[0] / "interfaces.json").read_text())
ROUTES = {path: WHOLE["openapi"]["paths"][path] for path in ("/api/v1/tasks/", "/api/v1/tasks/{id}/", SITE_FILE[0])}
RECORD = json.dumps(WHOLE | {"openapi": WHOLE["openapi"] | {"paths": ROUTES}})
GONE = object()
TASKS = "openapi|paths|/api/v1/tasks/"
SUBMITTED = f"{TASKS}|post|requestBody|content|application/json|schema"
TASK = "openapi|paths|/api/v1/tasks/{id}/|get|responses|200|content|application/json|schema"
SITE = "openapi|paths|/api/v1/site/apply/|post|requestBody|content|application/yaml|schema|properties"


def edited(place, value):
    record = node = json.loads(RECORD)
    *steps, last = place.split("|")
    for step in steps:
        node = node[int(step) if isinstance(node, list) else step]
    if value is not GONE:
        node[last] = value(node[last]) if callable(value) else value
    elif isinstance(node, list):
        node.remove(last)
    else:
        del node[last]
    return record


def flag(name, **changes):
    return lambda parameters: [one | changes if name in one["flags"] else one for one in parameters]


@pytest.mark.parametrize(
    ("place", "value", "expected"),
    [
        (TASKS, GONE, "POST /api/v1/tasks/: is gone"),
        (f"{TASKS}|get|parameters", [], "GET /api/v1/tasks/ query state: is gone"),
        (f"{TASKS}|get|parameters|0|required", True, ": is required"),
        (f"{TASKS}|get|operationId", "list", "operationId is list"),
        (f"{TASKS}|get|responses|200", GONE, "GET /api/v1/tasks/ 200: is gone"),
        (f"{SUBMITTED}|properties|env", GONE, "body.env: is gone"),
        (f"{SUBMITTED}|required", ["command", "image"], "body.image: is required"),
        (f"{SUBMITTED}|properties|vcpus|maximum", 2, "body.vcpus: maximum was"),
        (f"{SUBMITTED}|properties|vcpus|type", "string", "body.vcpus: does not take the type integer"),
        (f"{SUBMITTED}|properties|profile|pattern", "^[a-z]+$", "body.profile: does not take"),
        (f"{TASK}|properties|exit_code", GONE, "200.exit_code: is gone"),
        (f"{TASK}|properties|id|type", ["string", "null"], "200.id: may also be null"),
        (f"{TASK}|properties|state|enum", ["queued"], "200.state: the value 'running' is gone"),
        (f"{TASK}|required", [], "200.id: may be left out"),
        ("openapi|components|schemas|Problem|properties|detail", GONE, "4XX.detail: is gone"),
        (f"{SITE}|mirrors", GONE, "site.yaml.mirrors: is gone"),
        (f"{SITE}|profiles|maxProperties", 10, "site.yaml.profiles: maxProperties was 2000"),
        (f"{SITE}|roles|additionalProperties|properties|limits", GONE, "site.yaml.roles.*.limits: is gone"),
        ("commands|fumehood sandbox pause", GONE, "fumehood sandbox pause: is gone"),
        ("commands|fumehood backup", lambda all: all[1:], "fumehood backup argument 1: is gone"),
        ("commands|fumehood run", flag("--profile", flags=["--rules"]), "fumehood run --profile: is gone"),
        ("commands|fumehood run", flag("--profile", required=True), "fumehood run --profile: is required"),
        ("commands|fumehood run", flag("--profile", choices=["none"]), "--profile: narrowed in choices"),
        ("commands|fumehood run", flag("--profile", type="int"), "--profile: narrowed in type"),
        ("commands|fumehood run", flag("--secret", many=False), "--secret: narrowed in many"),
        ("commands|fumehood up", flag("--port", maximum=1), "--port: narrowed in maximum"),
        ("settings|FUMEHOOD_GATEWAY_IDLE_SECONDS", GONE, "FUMEHOOD_GATEWAY_IDLE_SECONDS is gone"),
        ("events|lockdown.set", GONE, "lockdown.set is gone"),
        ("metrics|fumehood_lockdown", GONE, "fumehood_lockdown is gone"),
        ("metrics|fumehood_sandboxes|labels", [], "fumehood_sandboxes was"),
        ("installer|--site VALUE", GONE, "--site VALUE is gone"),
        ("installer|fumehood_archive", GONE, "fumehood_archive is gone"),
        ("python|appliance.machines.client:Launcher.save", GONE, "Launcher.save is gone"),
        ("python|appliance.images:build_guest", "progress", "build_guest took (progress=)"),
    ],
)
def test_a_break_is_named(place, value, expected):
    found = breaks(json.loads(RECORD), edited(place, value))
    assert any(expected in one for one in found), found


@pytest.mark.parametrize(
    ("place", "value"),
    [
        (f"{SUBMITTED}|properties|colour", {"type": "string"}),
        (f"{SUBMITTED}|properties|vcpus|maximum", GONE),
        (f"{SUBMITTED}|properties|profile|pattern", "^.{1,99}$"),
        (f"{TASK}|properties|colour", {"type": "string"}),
        (f"{TASK}|properties|state|enum", lambda states: [*states, "dreaming"]),
        ("commands|fumehood run", flag("--profile", flags=["--profile", "-p", "--rules"])),
        ("settings", lambda names: [*names, "FUMEHOOD_COLOUR"]),
    ],
)
def test_growth_is_no_break(place, value):
    assert breaks(json.loads(RECORD), edited(place, value)) == []


def test_the_form_of_a_schema_does_not_matter_and_its_meaning_does():
    inline = {"type": "object", "properties": {"state": {"enum": ["a", "", None]}}, "required": ["state"]}
    state = {"oneOf": [{"$ref": "#/State"}, {"const": ""}, {"type": "null"}]}
    parts = {"State": {"type": "string", "enum": ["a"]}, "Task": {"type": "object", "properties": {"state": state}}}
    referring, comparison = {"allOf": [{"$ref": "#/Task"}, {"required": ["state"]}]}, Comparison({}, parts)
    for compare in (comparison.request, comparison.reply):
        assert list(compare(inline, referring, "task")) == []
    parts["State"]["enum"] = ["b"]
    for compare in (comparison.request, comparison.reply):
        assert list(compare(inline, referring, "task")) == ["task.state: the value 'a' is gone"]


@pytest.mark.parametrize(
    ("old", "new", "fits"),
    [
        ("a, b=", "a, b=, c=", True),
        ("a, *, b", "a=, b=", True),
        ("a, /", "other, /", True),
        ("a, b=", "a, b", False),
        ("a, b", "b, a", False),
        ("a, b=", "a, *, b=", False),
        ("a", "a, /", False),
        ("a", "a, *, b", False),
        ("a, *, b=", "a", False),
        ("*words, **more", "*words", False),
        ("a", None, False),
    ],
)
def test_a_function_must_take_every_call_that_it_took(old, new, fits):
    assert takes_every_call(old, new) is fits
