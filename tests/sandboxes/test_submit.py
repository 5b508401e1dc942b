import pytest
from django.db import transaction

from appliance.audit.models import Event
from appliance.errors import Conflict
from appliance.sandboxes import submission
from appliance.sandboxes.models import Image, Sandbox, Upload
from appliance.store.models import Setting
from tests.accounts import CODER, make_caller

pytestmark = pytest.mark.django_db

TRUE = {"command": ["true"]}


def test_omitted_fields_get_the_defaults(api, agent):
    reply = api(agent).post("tasks/", TRUE)
    assert reply.status_code == 201
    expected = {"state": "queued", "profile": "none", "secrets": [], "image": "base"}
    expected |= {"vcpus": 1, "memory_mib": 512, "disk_mib": 2048, "timeout": 600}
    assert {name: reply.json()[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("body", "status", "field", "said"),
    [
        ({}, 400, "command", "is required"),
        ({"command": []}, 400, "command", "must not be empty"),
        ({"command": [""]}, 400, "command[0]", "is empty"),
        ({"command": "ls -l"}, 400, "command", "must be a list"),
        ({**TRUE, "profil": "x"}, 400, "profil", 'did you mean "profile"'),
        ({**TRUE, "memory_mib": 1}, 400, "memory_mib", "at least 192"),
        ({**TRUE, "env": {"A=B": ""}}, 400, "env.A=B", "variable's name"),
        ({**TRUE, "secrets": ["llm-key"], "env": {"OPENAI_API_KEY": "x"}}, 400, "env.OPENAI_API_KEY", "llm-key"),
        ({**TRUE, "files": [{"path": "a"}]}, 400, "files[0]", "either"),
        ({**TRUE, "files": [{"path": "a/", "text": ""}]}, 400, "files[0].path", "names a folder"),
        ({**TRUE, "files": [{"path": "a", "upload": "0" * 20}]}, 400, "files[0].upload", "no upload"),
        ({**TRUE, "profile": "public"}, 403, "profile", "it may use: none, coding"),
        ({**TRUE, "memory_mib": 1025}, 403, "memory_mib", "which is 1024"),
        ({**TRUE, "timeout": 3601}, 403, "timeout", "which is 3600"),
        ({**TRUE, "files": [{"path": "a", "text": "x" * 2**20}]}, 413, "", "1 MiB"),
    ],
)
def test_a_bad_submission_is_named_and_changes_nothing(api, agent, body, status, field, said):
    reply = api(agent).post("tasks/", body)
    [error] = reply.json()["errors"]
    assert (reply.status_code, error.get("field", "")) == (status, field)
    assert said in error["message"]
    assert not Sandbox.objects.exists()
    assert Event.objects.filter(kind="access.refused").count() == (status == 403)


def test_an_image_can_be_pinned_by_its_digest(api, agent, base_image):
    assert api(agent).post("tasks/", {**TRUE, "image": base_image.digest}).json()["image"] == "base"
    other = Image.objects.create(name="other", digest="sha256:" + "1" * 64, size=1)
    assert api(agent).post("tasks/", {**TRUE, "image": other.digest}).status_code == 403


def test_an_idempotency_key_is_per_owner_and_per_body(api, agent, other_agent):
    def post(caller, body):
        return api(caller).post("tasks/", body, headers={"Idempotency-Key": "k"})

    first = post(agent, TRUE).json()["id"]
    assert post(agent, TRUE).json()["id"] == first
    assert post(other_agent, TRUE).json()["id"] != first
    assert post(agent, {"command": ["false"]}).status_code == 409
    assert Sandbox.objects.count() == 2


def test_a_submission_that_is_rolled_back_leaves_nothing_to_run(agent, django_capture_on_commit_callbacks):
    with django_capture_on_commit_callbacks() as wake_ups, pytest.raises(Conflict), transaction.atomic():
        submission.submit(agent, TRUE)
        raise Conflict
    assert (wake_ups, Sandbox.objects.count()) == ([], 0)


def test_the_queue_of_one_owner_is_bounded(api, coder):
    caller = make_caller("eager", CODER | {"limits": {"queued": 2}})
    assert [api(caller).post("tasks/", TRUE).status_code for _ in range(3)] == [201, 201, 429]


def test_draining_and_a_full_disk_refuse_new_work(api, agent, monkeypatch):
    Setting.write("draining", True)
    assert "drained" in api(agent).post("tasks/", TRUE).json()["detail"]
    Setting.write("draining", False)
    monkeypatch.setenv("FUMEHOOD_RESERVE_MIB", str(2**40))
    for route in ("tasks/", "sandboxes/", "uploads/"):
        reply = api(agent).post(route, TRUE if route == "tasks/" else None)
        assert (reply.status_code, "disk is full" in reply.json()["detail"]) == (503, True)


def test_an_upload_is_its_owners_alone(api, agent, other_agent):
    upload = api(agent).post("uploads/", b"abc", content_type="application/octet-stream").json()
    body = {**TRUE, "files": [{"path": "a", "upload": upload["id"]}]}
    assert [api(caller).post("tasks/", body).status_code for caller in (other_agent, agent)] == [400, 201]


def test_an_upload_past_the_limit_leaves_nothing(api, agent, settings, monkeypatch):
    before = set(settings.LAYOUT.uploads.iterdir())
    monkeypatch.setattr("appliance.uploads.MAX_BYTES", 10)
    assert api(agent).post("uploads/", b"x" * 11, content_type="application/octet-stream").status_code == 413
    assert (set(settings.LAYOUT.uploads.iterdir()), Upload.objects.count()) == (before, 0)


def test_the_audit_trail_has_names_of_variables_but_no_values(agent):
    submission.submit(agent, {"command": ["echo", "x" * 100_000], "env": {"PASSWORD": "hunter2"}})
    detail = Event.objects.get(kind="task.submitted").document["detail"]
    assert detail["env"] == ["PASSWORD"]
    assert "hunter2" not in str(detail)
    assert len(str(detail)) < 5000
