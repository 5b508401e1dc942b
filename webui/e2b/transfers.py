"""A sandbox's plain routes: its health, and files in and out."""

from collections.abc import Iterator
from contextlib import suppress

from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse

from appliance import schemas
from appliance.errors import Invalid, NotFound, Problem
from appliance.machines.guest import DiskFull
from appliance.sandboxes import specs
from appliance.sandboxes.workspace import Workspace
from webui import downloads, streams
from webui.api import reading
from webui.e2b import access, bodies
from webui.e2b.errors import Unsupported


def health(request: HttpRequest, space: Workspace) -> HttpResponseBase:
    with streams.slot(space.caller):
        space.stat("/")
    return HttpResponse(status=204)


def _checked(path: str) -> str:
    schemas.validate(path, specs.PATH, "path")
    return path


def read(request: HttpRequest, space: Workspace) -> HttpResponseBase:
    path = _checked(request.GET.get("path", ""))
    with streams.slot(space.caller):
        transfer = space.get(path, user=access.guest_user(request))
    return downloads.of_pieces(space.caller, transfer, path)


def _files(request: HttpRequest, received: Iterator[bytes]) -> Iterator[tuple[str, Iterator[bytes]]]:
    if any(name.lower().startswith("x-metadata-") for name in request.headers):
        raise Unsupported("metadata on files")
    encoding = request.headers.get("Content-Encoding", "identity").lower()
    if encoding not in ("identity", "gzip"):
        raise Unsupported("that Content-Encoding", "use gzip or none")
    body = bodies.gunzipped(received) if encoding == "gzip" else received
    if request.content_type == "multipart/form-data":
        return bodies.files(body, (request.content_params or {}).get("boundary", ""))
    return iter([("", body)])


def write(request: HttpRequest, space: Workspace) -> HttpResponseBase:
    path, user = request.GET.get("path", ""), access.guest_user(request)
    received = reading.chunks(request, space.sandbox.disk_mib << 20, "an upload to this sandbox")
    with streams.slot(space.caller):
        try:
            files = _files(request, received)
            written = [space.put(_checked(path or name), content, user=user) for name, content in files]
        except (Invalid, NotFound, DiskFull, Unsupported):
            # The SDKs read no answer until they have sent everything.
            with suppress(Problem):
                for _ in received:
                    space.recheck()
            raise
    return JsonResponse([{"name": entry.name, "type": "file", "path": entry.path} for entry in written], safe=False)
