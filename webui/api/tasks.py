"""tasks/: submit, wait, read the results, cancel."""

import time
from collections.abc import Iterator
from contextlib import suppress

from django.http import HttpResponseBase
from django.urls import path, re_path
from rest_framework.serializers import BooleanField, SerializerMethodField

from appliance import schemas
from appliance.access.callers import Caller
from appliance.errors import Problem
from appliance.sandboxes import lifecycle, outputs, queries, specs, submission
from appliance.sandboxes.models import Kind, Sandbox
from appliance.schemas import BOOLEAN, INTEGER, STRING
from webui import downloads
from webui.api import sse
from webui.api import work as shared
from webui.api.base import Request, Response, View, describe, only_page, page_of, slot, stream
from webui.api.replies import Texts

ARTIFACT = schemas.record(
    {"path": STRING, "size": INTEGER, "executable": BOOLEAN, "link_target": STRING, "has_content": BOOLEAN},
    ["path", "size"],
)
OFFSET = schemas.integer(0, default=0, description="The byte to start at.")
STREAM_SECONDS = 3600
KEEPALIVE_SECONDS = 5


class TaskSerializer(shared.WorkSerializer):
    command = Texts()
    exit_code = SerializerMethodField()
    truncated = BooleanField()

    def get_exit_code(self, task: Sandbox) -> int | None:
        return task.exit_code if task.is_final else None


class Tasks(View):
    @describe("List tasks, newest first", reply=TaskSerializer(many=True), query=shared.LIST_QUERY)
    def get(self, request: Request) -> Response:
        return shared.listing(request, self.query(shared.LIST_QUERY), Kind.TASK, self.show)

    @describe("Submit a task", body=specs.TASK, reply=TaskSerializer(), status=201, headers=shared.ONCE)
    def post(self, request: Request) -> Response:
        """The same `Idempotency-Key` and body give the same task again; another body gets a 409."""
        task = submission.submit(request.caller, self.body(), request.headers.get("Idempotency-Key", ""))
        return self.reply(task, Location=f"{request.path}{task.id}/")


class Task(View):
    @describe("Read a task, or wait for its final state", reply=TaskSerializer(), query={"wait": shared.WAIT})
    def get(self, request: Request, id: str) -> Response:
        seconds = self.query({"wait": shared.WAIT}).get("wait")
        if not seconds:
            return self.reply(queries.get(request.caller, Kind.TASK, id))
        with slot(request.caller):
            return self.reply(queries.wait_until(request.caller, Kind.TASK, id, lambda _: False, seconds))


class Cancel(View):
    @describe("Cancel a task", body=shared.WHY, reply=TaskSerializer())
    def post(self, request: Request, id: str) -> Response:
        """Its egress is cut at once. It becomes `cancelled` when its output and artifacts have been collected."""
        return self.reply(lifecycle.end(request.caller, Kind.TASK, id, self.body(shared.WHY).get("why", "")))


class Output(View):
    name = ""

    @describe("Read what a task has written so far", query={"offset": OFFSET}, reply_type=downloads.BYTES)
    def get(self, request: Request, id: str) -> HttpResponseBase:
        offset = self.query({"offset": OFFSET})["offset"]
        file = outputs.open_stream(queries.get(request.caller, Kind.TASK, id), self.name)
        return downloads.of_file(request.caller, file, f"{id}.{self.name}", offset)


class Stream(View):
    @describe("Follow a task", reply_type=sse.TYPE, headers=sse.HEADERS)
    def get(self, request: Request, id: str) -> HttpResponseBase:
        """Server-sent events. `stdout` and `stderr` carry `{"base64": ...}`; `state` and the last, `end`, the task.

        A stream that closes before `end` is resumed with `Last-Event-ID`.
        """
        queries.get(request.caller, Kind.TASK, id)
        return stream(request.caller, _events(request.caller, id, sse.position(request)), sse.TYPE)


def _events(caller: Caller, id: str, offsets: list[int]) -> Iterator[str]:
    state, spoke = "", time.monotonic()
    with suppress(Problem):  # The caller lost its right to see. Resuming tells it why.
        for task, name, data in outputs.follow(caller, id, offsets, STREAM_SECONDS):
            if data:
                yield sse.output(name, data, offsets)
            elif task.state != state:
                state = task.state
                yield sse.event("end" if task.is_final else "state", TaskSerializer(task).data, offsets)
            elif time.monotonic() - spoke > KEEPALIVE_SECONDS:
                spoke = time.monotonic()
                yield sse.KEEPALIVE


class Artifacts(View):
    @describe("List a task's artifacts", reply=page_of(ARTIFACT))
    def get(self, request: Request, id: str) -> Response:
        task = queries.get(request.caller, Kind.TASK, id)
        return only_page([] if task.outputs_pruned else task.artifacts)


class Artifact(View):
    @describe("Download an artifact", reply_type=downloads.BYTES)
    def get(self, request: Request, id: str, name: str) -> HttpResponseBase:
        task = queries.get(request.caller, Kind.TASK, id)
        return downloads.of_file(request.caller, outputs.open_artifact(request.caller, task, name), name)


urlpatterns = [
    path("tasks/", Tasks.as_view()),
    path("tasks/<str:id>/", Task.as_view()),
    path("tasks/<str:id>/cancel/", Cancel.as_view()),
    path("tasks/<str:id>/stdout/", Output.as_view(name="stdout")),
    path("tasks/<str:id>/stderr/", Output.as_view(name="stderr")),
    path("tasks/<str:id>/stream/", Stream.as_view()),
    path("tasks/<str:id>/artifacts/", Artifacts.as_view()),
    re_path(r"^tasks/(?P<id>[^/]+)/artifacts/(?P<name>[\s\S]+)$", Artifact.as_view()),
]
