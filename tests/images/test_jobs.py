"""Who may make and remove images, and what becomes of a job that cannot end well. A stand-in keeps the digests."""

import hashlib

import pytest

from appliance import uploads
from appliance.access import roles, tokens
from appliance.audit.models import Event
from appliance.catalog import image_jobs, images
from appliance.errors import Conflict, Forbidden, Invalid
from appliance.machines.client import LauncherDown
from appliance.sandboxes import host
from appliance.sandboxes.models import Image, ImageJob
from tests.accounts import make_caller
from tests.images.archives import entry, saved, tar

ARCHIVE = saved(tar(entry("hello", bytes(2 << 20))), Env=["TOKEN=hunter2"])


class Shelf:
    def __init__(self):
        self.digests, self.is_down = {"sha256:base"}, False

    def status(self):
        if self.is_down:
            raise LauncherDown("down")

    def install_image(self, path):
        self.digests.add(digest := f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}")
        return digest

    def images(self):
        return list(self.digests)

    def remove_image(self, digest):
        self.digests.remove(digest)


@pytest.fixture(autouse=True)
def shelf(db, monkeypatch):
    Image.objects.create(name="base", digest="sha256:base", size=1)
    monkeypatch.setattr(host, "launcher", lambda shelf=Shelf(): shelf)  # noqa: B008
    return host.launcher()


def queue(caller, name="tool"):
    return images.import_upload(caller, name, uploads.receive(caller, [ARCHIVE]).id)


def outcome(job):
    image_jobs.tend()
    job.refresh_from_db()
    return job.state, job.error


def test_an_agent_sees_its_roles_images_and_changes_none(api, agent):
    Image.objects.create(name="private", digest="sha256:private", size=1)
    assert [image["name"] for image in api(agent).get("images/").json()["results"]] == ["base"]
    assert {api(agent).get(f"images/{name}/").status_code for name in ("private", "sha256:private")} == {404}
    refused = [
        api(agent).delete("images/base/"),
        api(agent).post("images/", {"name": "a"}),
        api(agent).get("image-jobs/"),
    ]
    assert [reply.status_code for reply in refused] == [403] * 3


def test_names_that_will_not_do(admin):
    queue(admin)
    for name, problem, cause in [
        ("Base", Conflict, "comes with"),
        ("TOOL", Conflict, "being made"),
        ("a/b", Invalid, "name"),
    ]:
        with pytest.raises(problem, match=cause):
            images.check_name(admin, name)
    with pytest.raises(Conflict, match="comes with"):
        images.remove(admin, "sha256:base")


def test_an_image_outside_the_role_is_neither_replaced_nor_removed():
    Image.objects.create(name="theirs", digest="sha256:theirs", size=1)
    builder = make_caller("builder", {"permissions": ["images.manage"], "images": ["base"]})
    images.check_name(builder, "new")
    for change in (queue, images.remove):
        with pytest.raises(Forbidden, match='image "theirs" is outside role'):
            change(builder, "theirs")


def test_anothers_upload_cannot_be_imported(admin, agent):
    with pytest.raises(Invalid, match="you have no upload"):
        images.import_upload(admin, "tool", uploads.receive(agent, [ARCHIVE]).id)


def test_an_image_that_a_role_names_is_not_removed(admin):
    Image.objects.create(name="tool", digest="sha256:tool", size=1)
    roles.save(admin, "builder", {"images": ["tool"]})
    with pytest.raises(Conflict, match='in use by role "builder"'):
        images.remove(admin, "tool")


def test_a_job_waits_for_the_launcher_and_goes_on_after_a_crash(admin, shelf, settings):
    job, shelf.is_down = queue(admin), True
    assert outcome(job) == ("queued", "")
    shelf.is_down = False
    ImageJob.objects.update(state="running", attempts=1)
    (settings.LAYOUT.uploads / "image-left/root").mkdir(parents=True)
    shelf.digests.add("sha256:installed-before-the-crash")
    assert outcome(job) == ("succeeded", "")
    assert shelf.digests == {"sha256:base", job.digest}
    assert not list(settings.LAYOUT.uploads.glob("image-*"))
    assert Event.objects.get(kind="config.changed", subject="image:tool").detail["after"]["env"] == ["TOKEN"]


def test_a_job_that_keeps_being_interrupted_ends(admin):
    job = queue(admin)
    ImageJob.objects.update(state="running", attempts=image_jobs.ATTEMPTS)
    assert outcome(job) == ("failed", "it was interrupted 2 times")


def test_a_replacement_over_the_limit_leaves_the_old_image(admin, monkeypatch):
    Image.objects.create(name="tool", digest="sha256:old", size=1)
    monkeypatch.setenv("FUMEHOOD_MAX_IMAGE_MIB", "1")
    assert "limit of 1 MiB" in outcome(queue(admin))[1]
    assert images.get(admin, "tool").digest == "sha256:old"


def test_a_revoked_token_makes_no_image(system):
    job = queue(builder := make_caller("builder", {"permissions": ["images.manage"]}))
    tokens.revoke(system, builder.token_id)
    assert "no longer valid" in outcome(job)[1]
    assert not Image.objects.filter(name="tool").exists()
