"""A terminal in one's own running sandbox. The page polls for output, so each wait checks the session."""

import time

from django.http import HttpResponse, HttpResponseBase, JsonResponse
from django.urls import path

from appliance.images import terminal
from appliance.schemas import LARGEST_NUMBER, STRING, integer
from webui import downloads
from webui.api import reading
from webui.console import flows
from webui.console.middleware import POLICY
from webui.console.pages import WRITE, Request, page, show
from webui.console.views.sandboxes import standing
from webui.console.views.workspace import inside, way_out

TAG = "console terminal"
WAIT_SECONDS = 10
MOST_TYPED = 1 << 20

_SHELL = ["sh", "-c", "command -v bash >/dev/null && exec bash -l; exec sh -l"]
_SIZE = {"columns": integer(1, 1000, default=80), "rows": integer(1, 1000, default=24)}
_COMMAND = {"command": {**STRING, "maxLength": 64, "x-required": True}}


@page("sandboxes.create")
def index(request: Request, id: str) -> HttpResponseBase:
    if out := way_out(request, id):
        return out
    with inside(request, id) as space:
        context = standing(request, space.sandbox)
    response = show(request, "sandbox_terminal", tab="terminal", installed=bool(terminal.folders()), **context)
    # xterm.js draws with style elements of its own. Scripts stay as limited as on every page.
    response["Content-Security-Policy"] = POLICY.replace("style-src 'self'", "style-src 'self' 'unsafe-inline'")
    return response


@page("sandboxes.create", methods=WRITE)
def attach(request: Request, id: str) -> HttpResponseBase:
    """Answer with the shell that an earlier page left running, or else with a new one."""
    size = reading.query(request.GET, _SIZE)
    with inside(request, id) as space:
        if shell := next((one for one in space.commands() if one.tag == TAG and not one.exit), None):
            space.resize(shell.id, **size)
        else:
            shell = space.start(
                _SHELL, env={"TERM": "xterm-256color"}, terminal=(size["columns"], size["rows"]), tag=TAG
            )
    return JsonResponse({"command": shell.id})


@page("sandboxes.create")
def output(request: Request, id: str) -> HttpResponseBase:
    asked = reading.query(request.GET, _COMMAND | {"offset": integer(0, LARGEST_NUMBER, default=0)})
    deadline = time.monotonic() + WAIT_SECONDS
    with inside(request, id) as space:
        pieces = space.follow(asked["command"], asked["offset"])
        piece = next(one for one in pieces if one.stdout or one.exit or time.monotonic() > deadline)
    headers = {"X-Offset": piece.stdout_offset} | ({"X-Exit-Code": piece.exit.code} if piece.exit else {})
    return HttpResponse(piece.stdout, downloads.BYTES, headers=headers)


@page("sandboxes.create", methods=WRITE)
def keys(request: Request, id: str) -> HttpResponseBase:
    command = reading.query(request.GET, _COMMAND)["command"]
    with inside(request, id) as space:
        space.input_of(command).write(b"".join(flows.raw_body(request, MOST_TYPED, "what is pasted at once")))
    return HttpResponse(status=204)


@page("sandboxes.create", methods=WRITE)
def resize(request: Request, id: str) -> HttpResponseBase:
    asked = reading.query(request.GET, _COMMAND | _SIZE)
    with inside(request, id) as space:
        space.resize(asked["command"], asked["columns"], asked["rows"])
    return HttpResponse(status=204)


urlpatterns = [
    path("sandboxes/<id>/terminal/", index, name="sandbox-terminal"),
    path("sandboxes/<id>/terminal/attach/", attach, name="sandbox-terminal-attach"),
    path("sandboxes/<id>/terminal/output/", output, name="sandbox-terminal-output"),
    path("sandboxes/<id>/terminal/keys/", keys, name="sandbox-terminal-keys"),
    path("sandboxes/<id>/terminal/resize/", resize, name="sandbox-terminal-resize"),
]
