"""images/ and image-jobs/: what sandboxes boot from, and the making of more."""

from contextlib import nullcontext
from typing import Any

from django.urls import path

from appliance import schemas
from appliance.catalog import images
from appliance.errors import Invalid
from appliance.sandboxes import specs
from appliance.sandboxes.models import Image, ImageJob
from appliance.schemas import INTEGER, STRING, TIME
from webui.api.base import PAGE_QUERY, Request, Response, View, describe, only_page, page, page_of, slot
from webui.api.work import WAIT

IMAGE = schemas.record(
    {
        **dict.fromkeys(("name", "digest", "origin", "user", "workdir"), STRING),
        "size": INTEGER,
        "env": {"type": "object", "additionalProperties": STRING},
        "created_at": TIME,
    }
)
_JOB_TEXTS = ("id", "name", "state", "progress", "error", "digest")
JOB = schemas.record(
    {**dict.fromkeys((*_JOB_TEXTS, "owner"), STRING), "created_at": TIME, "ended_at": schemas.nullable(TIME)}
)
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


def show(image: Image) -> dict[str, Any]:
    fields = {name: getattr(image, name) for name in ("name", "digest", "size", "origin", "created_at")}
    return {**fields, "env": {}, "user": "", "workdir": "", **image.config}


def show_job(job: ImageJob) -> dict[str, Any]:
    return {name: getattr(job, name) for name in (*_JOB_TEXTS, "created_at", "ended_at")} | {"owner": job.owner_name}


class Images(View):
    @describe("List images", query=PAGE_QUERY, reply=page_of(IMAGE))
    def get(self, request: Request) -> Response:
        """Without `config.view` or `images.manage`, those that your role may use."""
        return page(request, self.query(PAGE_QUERY), images.visible(request.caller), show, "name")

    @describe("Make or replace an image", body=MAKE, query=_CHECK, reply=JOB, status=(202, 204))
    def post(self, request: Request) -> Response:
        """Answers with a job; follow it at `image-jobs/ID/`."""
        request.caller.require("images.manage")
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
        return Response(show_job(job), status=202)


class One(View):
    @describe("Read an image, by its name or its digest", reply=IMAGE)
    def get(self, request: Request, name: str) -> Response:
        return Response(show(images.get(request.caller, name)))

    @describe("Remove an image that nothing uses", status=204)
    def delete(self, request: Request, name: str) -> Response:
        images.remove(request.caller, name)
        return Response(status=204)


class Jobs(View):
    @describe("List the latest image jobs", reply=page_of(JOB))
    def get(self, request: Request) -> Response:
        return only_page(map(show_job, images.jobs(request.caller, 100)))


class OneJob(View):
    @describe("Read an image job, or wait for its end", query=_WAIT, reply=JOB)
    def get(self, request: Request, id: str) -> Response:
        """`state` is `queued`, `running`, `succeeded` or `failed`."""
        wait = self.query(_WAIT)["wait"]
        with slot(request.caller) if wait else nullcontext():
            return Response(show_job(images.job(request.caller, id, wait)))


urlpatterns = [
    path("images/", Images.as_view()),
    path("images/<str:name>/", One.as_view()),
    path("image-jobs/", Jobs.as_view()),
    path("image-jobs/<str:id>/", OneJob.as_view()),
]
