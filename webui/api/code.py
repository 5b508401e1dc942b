"""sandboxes/ID/code/ and contexts/: run code in a sandbox's long-lived kernels."""

import json
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from django.http import HttpResponseBase, JsonResponse
from django.urls import path
from rest_framework import serializers

from appliance import schemas
from appliance.errors import Problem
from appliance.machines.guest.code_output import JSON_FORMATS, TEXT_FORMATS
from appliance.machines.guest.interpreter import Context
from appliance.sandboxes import interpreter, queries
from appliance.schemas import BOOLEAN, STRING
from webui.api import sse
from webui.api.base import Request, Response, View, describe, slot, stream
from webui.api.replies import DataclassReply, Plain
from webui.api.work import inside


def _request(longest: int, default: int) -> schemas.Schema:
    timeout = schemas.integer(1, longest, default=default, description="Seconds after which the code is interrupted.")
    return schemas.record({**interpreter.RUN, "timeout": timeout}, ["code"])


RUN = _request(queries.LONGEST_WAIT, queries.LONGEST_WAIT)
STREAMED_RUN = _request(2**31 - 1, 300)
RESULT = schemas.record(
    {
        "is_main_result": {**BOOLEAN, "description": "True for the last expression's value, false for what was shown."},
        **dict.fromkeys(TEXT_FORMATS.values(), STRING),
        **{name: {} for name in JSON_FORMATS.values()},
        "extra": {"type": "object", "description": "Other formats, by media type."},
    },
    ["is_main_result"],
    description="One value, in each format that it has. `png`, `jpeg` and `pdf` are base64.",
)


class ExecutionSerializer(serializers.Serializer):
    id = serializers.CharField()
    context = serializers.CharField()  # type: ignore[assignment]
    execution_count = serializers.IntegerField(allow_null=True)
    stdout = serializers.CharField()
    stderr = serializers.CharField()
    results = Plain({"type": "array", "items": RESULT})
    error = Plain(schemas.nullable(schemas.complete(dict.fromkeys(("name", "value", "traceback"), STRING))))


class ContextSerializer(DataclassReply):
    dataclass = Context


def _start(view: View, id: str, schema: schemas.Schema) -> interpreter.Run:
    with inside(view.request, id) as space:
        return interpreter.start(space, **{"timeout": schema["properties"]["timeout"]["default"], **view.body(schema)})


class Code(View):
    @describe("Run code", body=RUN, reply=ExecutionSerializer())
    def post(self, request: Request, id: str) -> HttpResponseBase:
        """Answers when the code has ended. An error in the code is `error` in a 200. Variables last from run to run.
        `code/stream/` allows a longer timeout."""
        found: dict[str, list[Any]] = {kind: [] for kind in ("started", "stdout", "stderr", "result", "error")}
        with closing(_start(self, id, RUN)) as run, slot(request.caller):
            for message in filter(None, run):
                kind = message.pop("type")
                found[kind].append(message["text"] if kind in ("stdout", "stderr") else message)
        execution = {
            "id": run.id,
            "context": run.context,
            "execution_count": found["started"][0]["execution_count"] if found["started"] else None,
            **{name: "".join(found[name]) for name in ("stdout", "stderr")},
            "results": found["result"],
            "error": found["error"][0] if found["error"] else None,
        }
        return JsonResponse(self.show(execution))  # In ASCII, since a guest's text need not be valid Unicode.


class CodeStream(View):
    @describe("Run code, and follow it", body=STREAMED_RUN, reply_type=sse.TYPE)
    def post(self, request: Request, id: str) -> HttpResponseBase:
        """Server-sent events: `started`, then any of `stdout`, `stderr` and `result`, `exception` if the code failed,
        and `end`. `error` takes the place of `end` if it can no longer be followed. Closing the connection interrupts
        the code."""
        return stream(request.caller, _Events(_start(self, id, STREAMED_RUN)), sse.TYPE)


class _Events:
    def __init__(self, run: interpreter.Run) -> None:
        self._run = run
        self.close = run.close

    def __iter__(self) -> Iterator[str]:
        try:
            for message in self._run:
                if message is None:
                    yield sse.KEEPALIVE
                else:
                    yield _event(message.pop("type").replace("error", "exception"), message)
            yield _event("end", {"id": self._run.id})
        except Problem as error:
            yield _event("error", {"code": error.code, "detail": str(error)})


def _event(name: str, data: Any) -> str:
    return f"event: {name}\ndata: {json.dumps(data)}\n\n"


class Contexts(View):
    @describe("List a sandbox's contexts", reply=ContextSerializer(many=True))
    def get(self, request: Request, id: str) -> Response:
        with inside(request, id) as space:
            return self.reply(interpreter.contexts(space))

    @describe("Add a context", body=interpreter.NEW_CONTEXT, reply=ContextSerializer(), status=201)
    def post(self, request: Request, id: str) -> Response:
        """A context has a kernel and variables of its own. Its runs take turns; those of two contexts do not."""
        with inside(request, id) as space:
            return self.reply(interpreter.create_context(space, **self.body(interpreter.NEW_CONTEXT)))


class OneContext(View):
    @describe("Remove a context", status=204)
    def delete(self, request: Request, id: str, context: str) -> Response:
        with inside(request, id) as space:
            interpreter.remove_context(space, context)
        return Response(status=204)


class Restart(View):
    @describe("Restart a context, which loses its variables", status=204)
    def post(self, request: Request, id: str, context: str) -> Response:
        with inside(request, id) as space:
            interpreter.restart_context(space, context)
        return Response(status=204)


urlpatterns = [
    path("sandboxes/<str:id>/code/", Code.as_view()),
    path("sandboxes/<str:id>/code/stream/", CodeStream.as_view()),
    path("sandboxes/<str:id>/contexts/", Contexts.as_view()),
    path("sandboxes/<str:id>/contexts/<str:context>/", OneContext.as_view()),
    path("sandboxes/<str:id>/contexts/<str:context>/restart/", Restart.as_view()),
]
