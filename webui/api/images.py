"""images/ and image-jobs/: what sandboxes boot from, and the making of more."""

from contextlib import nullcontext

from django.urls import path
from rest_framework.serializers import CharField, DictField, IntegerField, Serializer

from appliance import schemas
from appliance.catalog import builds, images
from appliance.errors import Invalid
from appliance.sandboxes import specs
from appliance.sandboxes.models import Image, ImageJob
from webui.api.base import PAGE_QUERY, Request, Response, View, describe, page, slot
from webui.api.replies import ModelReply, TextOrNull
from webui.api.work import WAIT

MAKE = schemas.record(
    {
        "name": schemas.NAME,
        "upload": {**specs.ID, "description": "An uploaded `docker save` or OCI archive."},
        "tag": images.TAG,
        "sandbox": {**specs.ID, "description": "Or a running sandbox of yours, whose files are saved."},
    },
    ["name"],
)
_CHECK = {"check": {**schemas.BOOLEAN, "description": "Only say, by a 204 or a refusal, whether the name would do."}}
_WAIT = {"wait": {**WAIT, "default": 0}}
_LOG = {**_WAIT, "offset": schemas.integer(0, 2**31, default=0, description="The entries to pass over.")}


class ImageSerializer(ModelReply):
    env = DictField(source="config.env", child=CharField(), default=dict)
    user = CharField(source="config.user", default="")
    workdir = CharField(source="config.workdir", default="")

    class Meta:
        model = Image
        fields = ["name", "digest", "size", "origin", "created_at"]


class ImageJobSerializer(ModelReply):
    state = CharField(help_text="queued, running, succeeded or failed")
    owner = CharField(source="owner_name")
    sandbox = TextOrNull()

    class Meta:
        model = ImageJob
        fields = ["id", "name", "progress", "error", "digest", "created_at", "ended_at"]


class LogEntrySerializer(Serializer):
    time = CharField()
    step = IntegerField()
    text = CharField()


class LogSerializer(Serializer):
    job = ImageJobSerializer()
    entries = LogEntrySerializer(many=True, help_text="At most 1,000. The log is over when an ended job gives none.")


class Images(View):
    @describe("List images", query=PAGE_QUERY, reply=ImageSerializer(many=True))
    def get(self, request: Request) -> Response:
        """Without `config.view` or `images.manage`, those that your role may use."""
        return page(request, self.query(PAGE_QUERY), images.visible(request.caller), self.show, "name")

    @describe(
        "Make or replace an image",
        body=MAKE,
        query=_CHECK,
        reply=ImageJobSerializer(),
        status=(202, 204),
        needs=("images.manage",),
    )
    def post(self, request: Request) -> Response:
        """Answers with a job; follow it at `image-jobs/ID/`."""
        asked = self.body(MAKE)
        if self.query(_CHECK).get("check"):
            images.check_name(request.caller, asked["name"])
            return Response(status=204)
        if ("upload" in asked) == ("sandbox" in asked):
            raise Invalid("an image needs either `upload` or `sandbox`", field="upload")
        if "upload" in asked:
            job = images.import_upload(request.caller, asked["name"], asked["upload"], asked.get("tag", ""))
        else:
            job = images.save_sandbox(request.caller, asked["name"], asked["sandbox"])
        return self.reply(job)


class Builds(View):
    @describe(
        "Build an image from a Dockerfile",
        body=builds.BUILD,
        query={"check": {**schemas.BOOLEAN, "description": "Only say whether all but the context would do."}},
        reply=ImageJobSerializer(),
        status=(202, 204),
        needs=("images.manage",),
    )
    def post(self, request: Request) -> Response:
        """It runs in a sandbox of yours, so it also needs `sandboxes.create`."""
        if self.query(_CHECK).get("check"):
            builds.check_dockerfile(request.caller, self.body())
            return Response(status=204)
        return self.reply(builds.from_dockerfile(request.caller, self.body()))


class Pulls(View):
    @describe(
        "Import an image from a registry",
        body=builds.PULL,
        reply=ImageJobSerializer(),
        status=202,
        needs=("images.manage",),
    )
    def post(self, request: Request) -> Response:
        """A sandbox of yours fetches it, under `profile` and with `secrets`."""
        return self.reply(builds.pull(request.caller, self.body()))


class One(View):
    @describe("Read an image, by its name or its digest", reply=ImageSerializer())
    def get(self, request: Request, name: str) -> Response:
        return self.reply(images.get(request.caller, name))

    @describe("Remove an image that nothing uses", status=204)
    def delete(self, request: Request, name: str) -> Response:
        images.remove(request.caller, name)
        return Response(status=204)


class Jobs(View):
    @describe("List the latest image jobs", reply=ImageJobSerializer(many=True))
    def get(self, request: Request) -> Response:
        return self.reply(images.jobs(request.caller, 100))


class OneJob(View):
    @describe("Read an image job, or wait for its end", query=_WAIT, reply=ImageJobSerializer())
    def get(self, request: Request, id: str) -> Response:
        wait = self.query(_WAIT)["wait"]
        with slot(request.caller) if wait else nullcontext():
            return self.reply(images.job(request.caller, id, wait))


class Log(View):
    @describe("Read the log of a build or a pull, or wait for more", query=_LOG, reply=LogSerializer())
    def get(self, request: Request, id: str) -> Response:
        query = self.query(_LOG)
        with slot(request.caller) if query["wait"] else nullcontext():
            job, entries = builds.log(request.caller, id, **query)
        return self.reply({"job": job, "entries": entries})


urlpatterns = [
    path("images/", Images.as_view()),
    path("images/<str:name>/", One.as_view()),
    path("image-builds/", Builds.as_view()),
    path("image-pulls/", Pulls.as_view()),
    path("image-jobs/<str:id>/log/", Log.as_view()),
    path("image-jobs/", Jobs.as_view()),
    path("image-jobs/<str:id>/", OneJob.as_view()),
]
