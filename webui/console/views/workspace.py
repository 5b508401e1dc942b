"""Inside one's own running sandbox: its commands and its files."""

import posixpath
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlencode

from django.contrib import messages
from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import redirect
from django.urls import path, reverse
from django_htmx.http import HttpResponseClientRedirect

from appliance import schemas
from appliance.errors import Conflict, Forbidden, Invalid, NotFound
from appliance.sandboxes import lifecycle, specs, workspace
from appliance.sandboxes.states import State
from appliance.sandboxes.workspace import Workspace
from webui import downloads
from webui.console import flows, forms, paging, wording
from webui.console.pages import FORM, WRITE, Request, page, show
from webui.console.views.sandboxes import standing
from webui.streams import slot

SHOWN_BYTES = 256 << 10
SHOWN_COMMANDS = 20
_WAIT_SECONDS = 0.5


class CommandForm(forms.Form):
    command = forms.text("Command", example="ls -la", required=True, code=True)
    command.widget.attrs["autofocus"] = True
    root = forms.switch("As root")


class FolderForm(forms.Form):
    name = forms.text("Name", required=True, code=True)


@contextmanager
def inside(request: Request, id: str) -> Iterator[Workspace]:
    """A guest may never answer, so each call into one holds a place among the streams."""
    with slot(request.caller), workspace.enter(request.caller, id) as space:
        yield space


def way_out(request: Request, id: str) -> HttpResponseBase | None:
    """These tabs exist only while the sandbox runs."""
    if request.method == "POST" or lifecycle.own(request.caller, id).state == State.RUNNING:
        return None
    url = reverse("console:sandbox", args=[id])
    return HttpResponseClientRedirect(url) if request.htmx else redirect(url)


@page("sandboxes.create", methods=FORM)
def commands(request: Request, id: str) -> HttpResponseBase:
    if out := way_out(request, id):
        return out
    form = CommandForm(flows.posted(request))
    with inside(request, id) as space:

        def start() -> HttpResponseBase:
            line = form.cleaned_data["command"]
            schemas.validate(line, specs.ARGUMENT, "command")
            started = space.start(["sh", "-c", line], user="root" if form.cleaned_data["root"] else None)
            return redirect(_address("sandbox-commands", id, command=started.id))

        if response := form.attempt(start):
            return response
        chosen = request.GET.get("command", "")
        result = _result(space, chosen) if chosen else {}
        known = space.commands()
    context = {
        "commands": known[::-1][:SHOWN_COMMANDS],
        "chosen": next((command for command in known if command.id == chosen), None),
        "going": any(not command.exit for command in known) or result.get("more"),
        **standing(request, space.sandbox),
    }
    return show(request, "sandbox_commands", form.status, tab="commands", form=form, result=result, **context)


def _result(space: Workspace, command_id: str) -> dict[str, Any]:
    """The start of both streams, as far as they have come."""
    streams, deadline, cut = {"stdout": b"", "stderr": b""}, time.monotonic() + _WAIT_SECONDS, False
    try:
        for piece in space.follow(command_id):
            streams["stdout"] += piece.stdout
            streams["stderr"] += piece.stderr
            cut = cut or piece.truncated or max(map(len, streams.values())) > SHOWN_BYTES
            if cut or time.monotonic() > deadline:
                break
    except NotFound:  # The guest keeps only its latest commands.
        return {}
    texts = {name: wording.output(data[:SHOWN_BYTES]) for name, data in streams.items()}
    return {**texts, "cut": cut, "more": not (cut or piece.exit)}


@page("sandboxes.create", methods=WRITE)
def stop(request: Request, id: str) -> HttpResponseBase:
    command_id = request.GET.get("command", "")
    with inside(request, id) as space:
        space.signal(command_id, signal.SIGKILL)
    return redirect(_address("sandbox-commands", id, command=command_id))


@page("sandboxes.create")
def files(request: Request, id: str) -> HttpResponseBase:
    if out := way_out(request, id):
        return out
    folder, why, entries = request.GET.get("path") or ".", "", []
    with inside(request, id) as space:
        try:
            folder = space.stat(folder).path
            entries = sorted(space.listdir(folder), key=lambda entry: (entry.kind != "directory", entry.name))
        except (NotFound, Invalid, Conflict, Forbidden) as problem:
            why = str(problem)
    parts = [part for part in folder.split("/") if part]
    trail = [(part, "/" + "/".join(parts[: index + 1])) for index, part in enumerate(parts)]
    context = {"folder": folder, "trail": trail, "why": why, "page": paging.by_number(request, entries, 100)}
    return show(request, "sandbox_files", tab="files", **context, **standing(request, space.sandbox))


@page("sandboxes.create")
def download(request: Request, id: str) -> HttpResponseBase:
    space, place = workspace.enter(request.caller, id), _place(request)
    with slot(request.caller):
        transfer = space.get(place)
    return downloads.of_pieces(request.caller, transfer, place)


@page("sandboxes.create", methods=WRITE)
def upload(request: Request, id: str) -> HttpResponseBase:
    """The body is the file itself, so it streams into the guest and never lies on the host."""
    with inside(request, id) as space:
        place = posixpath.join(_place(request), posixpath.basename(request.GET.get("file", "")))
        if "check" in request.GET:  # A browser does not listen for a refusal while it is sending.
            return HttpResponse(status=204)
        content = flows.raw_body(request, space.sandbox.disk_mib << 20, "a file in this sandbox")
        entry = space.put(place, content)
    messages.success(request, f"Uploaded {wording.output(entry.name)} ({wording.size(entry.size)}).")
    return HttpResponse(status=204)


@page("sandboxes.create", methods=FORM)
def make_folder(request: Request, id: str) -> HttpResponseBase:
    space, place, form = workspace.enter(request.caller, id), _place(request), FolderForm(flows.posted(request))

    def action() -> HttpResponseBase:
        with slot(request.caller):
            made = space.mkdir(posixpath.join(place, form.cleaned_data["name"]))
        return redirect(_address("sandbox-files", id, path=made.path))

    back = _address("sandbox-files", id, path=place)
    return flows.ask(request, action, "New folder", "Create", back, [], form)


@page("sandboxes.create", methods=FORM)
def remove(request: Request, id: str) -> HttpResponseBase:
    space, place = workspace.enter(request.caller, id), _place(request)
    back = _address("sandbox-files", id, path=posixpath.dirname(place))

    def action() -> HttpResponseBase:
        with slot(request.caller):
            space.remove(place)
        messages.success(request, f"Removed {wording.output(place)}.")
        return redirect(back)

    effects = [f"{wording.output(place)} is removed from the sandbox. A folder goes with all that is in it."]
    return flows.confirm(request, action, heading="Remove this?", button="Remove", back=back, effects=effects)


def _place(request: Request) -> str:
    schemas.validate(place := request.GET.get("path", ""), specs.PATH, "path")
    return place


def _address(route: str, id: str, **query: str) -> str:
    return f"{reverse(f'console:{route}', args=[id])}?{urlencode(query)}"


urlpatterns = [
    path("sandboxes/<id>/commands/", commands, name="sandbox-commands"),
    path("sandboxes/<id>/commands/stop/", stop, name="sandbox-stop"),
    path("sandboxes/<id>/files/", files, name="sandbox-files"),
    path("sandboxes/<id>/files/download/", download, name="sandbox-download"),
    path("sandboxes/<id>/files/upload/", upload, name="sandbox-upload"),
    path("sandboxes/<id>/files/folder/", make_folder, name="sandbox-folder"),
    path("sandboxes/<id>/files/remove/", remove, name="sandbox-remove"),
]
