"""Listing and deleting uploads, in the API and the console."""

import pytest

from appliance import uploads
from appliance.access import tokens
from appliance.errors import Unauthenticated
from appliance.sandboxes import submission
from appliance.sandboxes.models import Image, ImageJob, Sandbox, Upload
from tests.accounts import make_caller
from tests.console.support import Console, events, words


@pytest.fixture(autouse=True)
def base(layout, db):
    Image.objects.create(name="base", digest=f"sha256:{'0' * 64}", size=1)


def test_deleting_frees_the_quota_and_the_disk_and_is_recorded(
    api, agent, operator, monkeypatch, django_capture_on_commit_callbacks
):
    monkeypatch.setenv("FUMEHOOD_MAX_UPLOADS_MIB", "1")
    sent = api(agent).post("uploads/", bytes(1 << 20)).json()
    assert "fumehood upload delete" in api(agent).post("uploads/", b"x").json()["detail"]
    assert api(agent).get("uploads/").json()["results"] == [sent]
    assert api(operator).get("uploads/", owner="operator").json()["results"] == []
    path = Upload.objects.get().path

    with django_capture_on_commit_callbacks(execute=True):
        assert api(operator).delete(f"uploads/{sent['id']}/").status_code == 204
    assert not path.exists()
    [event] = events("upload.deleted")
    assert event.actor == "operator"
    assert event.detail == {"upload": sent["id"], "owner": "ci-bot", "bytes": 1 << 20, "sha256": sent["sha256"]}
    assert api(agent).post("uploads/", b"x").status_code == 201


def test_an_upload_stays_while_unfinished_work_needs_it(api, agent):
    upload = uploads.receive(agent, [b"input"])
    route = f"uploads/{upload.id}/"
    task = submission.submit(agent, {"command": ["true"], "files": [{"path": "a", "upload": upload.id}]})
    assert api(agent).get(route).json()["in_use"]
    assert f"needed by task {task.id}" in api(agent).delete(route).json()["detail"]

    Sandbox.objects.update(state="succeeded")
    ImageJob.objects.create(name="tools", upload=upload)
    assert api(agent).get(route).json()["in_use"]
    assert 'needed by the import of image "tools"' in api(agent).delete(route).json()["detail"]

    ImageJob.objects.update(state="failed")
    assert not api(agent).get(route).json()["in_use"]
    assert api(agent).delete(route).status_code == 204


def test_an_upload_whose_token_is_revoked_on_the_way_is_not_kept(agent, system, layout):
    def content():
        yield b"first"
        tokens.revoke(system, agent.token_id)
        yield b"second"

    with pytest.raises(Unauthenticated):
        uploads.receive(agent, content())
    assert not Upload.objects.exists() and not list(layout.uploads.iterdir())


def test_the_console_shows_and_deletes_what_the_role_may(agent):
    person = make_caller("dev", {"permissions": ["tasks.submit"]}, "user")
    own, other = uploads.receive(person, [b"mine"]), uploads.receive(agent, [b"theirs"])
    console = Console(person)
    page = words(console.get("uploads/"))
    assert own.id in page and other.id not in page
    assert console.post(f"uploads/{other.id}/delete/").status_code == 404
    assert console.post(f"uploads/{own.id}/delete/").status_code == 302
    assert list(Upload.objects.all()) == [other]
    assert "No uploads" in words(console.get("uploads/"))
