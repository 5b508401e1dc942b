"""The routes of E2B's code interpreter, which its SDKs address as port 49999."""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse
from django.urls import path

from appliance import schemas
from appliance.access.callers import Caller
from appliance.machines.guest.code_output import Message, error
from appliance.sandboxes import interpreter
from appliance.sandboxes.workspace import Workspace
from webui import streams
from webui.api import reading
from webui.api.problems import as_problem
from webui.e2b import access, errors, views
from webui.e2b.errors import Unsupported

_RENAMED = {"code": "code", "language": "language", "context_id": "context", "env_vars": "env"}
_EXECUTE = schemas.record({theirs: interpreter.RUN[ours] for theirs, ours in _RENAMED.items()}, ["code"])


def _route(identify: Callable[[HttpRequest], tuple[Caller, str]], **methods: views.View) -> views.View:
    """The SDKs show the body of these routes' errors as it is, so that is plain text."""

    def view(request: HttpRequest, **parameters: str) -> HttpResponseBase:
        try:
            caller, sandbox_id = identify(request)
            if request.method not in methods:
                raise Unsupported(f"{request.method} {request.path[:200]}")
            space = views.workspace_of(caller, sandbox_id)
            with streams.slot(caller), views.working(space):
                answer = methods[request.method](request, space, **parameters)
            return streams.stream(caller, answer, "application/x-ndjson") if isinstance(answer, _Lines) else answer
        except Exception as failure:
            response = errors.respond(failure)
            response.content = json.loads(response.content)["message"]
            response["Content-Type"] = "text/plain; charset=utf-8"
            return response

    return view


def _body(request: HttpRequest, space: Workspace, schema: schemas.Schema) -> dict[str, Any]:
    given = {name: value for name, value in reading.json_body(request).items() if value is not None}
    space.caller.confirm()
    schemas.validate(given, schema)
    return given


class _Lines:
    """A run as the SDKs read it. Closing it, as the server does when the client has gone, interrupts the code."""

    def __init__(self, run: interpreter.Run) -> None:
        self._run = run
        self.close = run.close

    def __iter__(self) -> Iterator[str]:
        try:
            for message in self._run:
                yield json.dumps(_translated(message)) + "\n"
        except Exception as failure:  # The SDKs would take a body that simply ends for success.
            yield json.dumps(error("SandboxError", str(as_problem(failure)))) + "\n"
        yield json.dumps({"type": "end_of_execution"}) + "\n"


def _translated(message: Message | None) -> Message:
    match message:
        case None:
            return {"type": "keepalive"}
        case {"type": "started"}:
            return {**message, "type": "number_of_executions"}
        case {"type": "stdout" | "stderr"}:
            return {**message, "timestamp": time.time_ns()}
        case {"type": "result", "text": text} if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
            return {**message, "text": text[1:-1]}  # E2B gives a string's value without its quotes.
    return message


def execute(request: HttpRequest, space: Workspace) -> Any:
    given = _body(request, space, _EXECUTE)
    return _Lines(interpreter.start(space, **{_RENAMED[name]: value for name, value in given.items()}))


def list_contexts(request: HttpRequest, space: Workspace) -> HttpResponseBase:
    return JsonResponse([asdict(context) for context in interpreter.contexts(space)], safe=False)


def create_context(request: HttpRequest, space: Workspace) -> HttpResponseBase:
    return JsonResponse(asdict(interpreter.create_context(space, **_body(request, space, interpreter.NEW_CONTEXT))))


def restart_context(request: HttpRequest, space: Workspace, id: str) -> HttpResponseBase:
    interpreter.restart_context(space, id)
    return HttpResponse(status=204)


def remove_context(request: HttpRequest, space: Workspace, id: str) -> HttpResponseBase:
    interpreter.remove_context(space, id)
    return HttpResponse(status=204)


urlpatterns = [
    path("execute", _route(access.by_access_token, POST=execute)),
    path("contexts", _route(access.by_traffic_token, GET=list_contexts, POST=create_context)),
    path("contexts/<str:id>", _route(access.by_traffic_token, DELETE=remove_context)),
    path("contexts/<str:id>/restart", _route(access.by_traffic_token, POST=restart_context)),
]
