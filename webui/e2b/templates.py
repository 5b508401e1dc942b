"""The SDKs' `Template.build` and `Template.exists`. A template is an image, and its id is its name.

Nothing is kept between the request for a build and its start: the build's id carries the sizes that were asked for.
"""

import re
from itertools import chain
from typing import Any

from django.core import signing
from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse

from appliance import schemas, uploads
from appliance.access.callers import Caller
from appliance.catalog import builds, images
from appliance.errors import NotFound, Unauthenticated
from appliance.sandboxes import queries, specs
from appliance.sandboxes.models import new_id
from appliance.sandboxes.states import State
from appliance.schemas import BOOLEAN, STRING, array, integer, record
from webui.api import reading
from webui.e2b import access, bodies, errors, options, sandboxes
from webui.e2b.errors import Unsupported
from webui.streams import slot

UPLOAD_SECONDS = 3600
_SALT = "e2b-template-upload"
_SIZES = {"cpuCount": "vcpus", "memoryMB": "memory_mib"}
_BUILD_ID = re.compile(r"([0-9a-f]{20})-([0-9]{1,9})-([0-9]{1,9})")
_HASH = {"type": "string", "pattern": "^[0-9a-f]{64}$", "x-expects": "a SHA-256 in hexadecimal"}
_REQUEST = record({"name": STRING, **{theirs: specs.COMMON[ours] for theirs, ours in _SIZES.items()}}, ["name"])
_STEP = record(
    {"type": STRING, "args": array(specs.ARGUMENT, 512), "filesHash": _HASH, "force": BOOLEAN, "forceUpload": BOOLEAN},
    ["type"],
)
_START = record({"fromImage": STRING, "fromTemplate": STRING, "force": BOOLEAN, "steps": array(_STEP, 1000)})
_STATUS = {"logsOffset": integer(0, 2**31, default=0), "limit": integer(0, default=100), "level": STRING}
_STATES = {State.QUEUED: "waiting", State.RUNNING: "building", State.SUCCEEDED: "ready", State.FAILED: "error"}


def request_build(request: HttpRequest, caller: Caller) -> HttpResponseBase:
    asked = options.accepted(sandboxes.body(request, caller), _REQUEST)
    if ":" in (name := asked["name"].removesuffix(":default")):
        raise Unsupported("tags of templates", "put the version in the name")
    images.check_name(caller, name)
    build_id = "-".join([new_id(), *(str(asked.get(size, 0)) for size in _SIZES)])
    reply = {"templateID": name, "buildID": build_id, "public": False, "names": [name], "tags": [], "aliases": [name]}
    return JsonResponse(reply, status=202)


def upload_link(request: HttpRequest, caller: Caller, name: str, files_hash: str) -> HttpResponseBase:
    """A build uses its uploads up, so each is asked for anew."""
    images.check_name(caller, name)
    schemas.validate(files_hash, _HASH, "hash")
    ticket = signing.dumps([caller.token_id, builds.upload_key(name, files_hash)], salt=_SALT)
    url = request.build_absolute_uri(f"/template-files?ticket={ticket}")  # nginx logs no query.
    return JsonResponse({"present": False, "url": url}, status=201)


def upload(request: HttpRequest) -> HttpResponseBase:
    """The SDKs send no API key here, so the URL is a signed pointer to the one that asked for it."""
    try:
        try:
            token_id, key = signing.loads(request.GET.get("ticket", ""), salt=_SALT, max_age=UPLOAD_SECONDS)
        except signing.BadSignature:
            raise Unauthenticated("this upload link is not valid, or has expired") from None
        caller = access.admit(request, token_id)
        caller.require("images.manage")
        if request.method != "PUT":
            raise Unsupported(f"{request.method} {request.path}")
        with slot(caller):
            pieces = reading.chunks(request, uploads.MAX_BYTES, "the files of a COPY")
            content = chain([first := next(pieces, b"")], pieces)
            # No header says whether the caller chose gzip.
            uploads.receive(
                caller, bodies.gunzipped(content) if first.startswith(b"\x1f\x8b") else content, is_tar=True, key=key
            )
        return HttpResponse()
    except Exception as error:
        return errors.respond(error)


def start(request: HttpRequest, caller: Caller, name: str, build_id: str) -> HttpResponseBase:
    asked, (id, *sizes) = options.accepted(sandboxes.body(request, caller), _START), _parts(build_id)
    wanted = {"name": name} | {
        field: int(size) for field, size in zip(_SIZES.values(), sizes, strict=True) if int(size)
    }
    base = options.image_named(asked.get("fromTemplate") or asked.get("fromImage") or options.DEFAULT_TEMPLATE)
    builds.from_template(caller, id, wanted, base, asked.get("steps", []))
    return HttpResponse(status=202)


def status(request: HttpRequest, caller: Caller, name: str, build_id: str) -> HttpResponseBase:
    query = reading.query(request.GET, _STATUS)
    job, entries = builds.log(caller, _parts(build_id)[0], query["logsOffset"])
    shown = [
        {"timestamp": entry["time"], "level": "info", "message": entry["text"], "step": str(entry["step"])}
        for entry in entries[: query["limit"]]
    ]
    reply: dict[str, Any] = {"templateID": job.name, "buildID": build_id, "status": _STATES[State(job.state)]}
    if job.error:
        reply["reason"] = {"message": job.error, "step": str(job.step or "base")}
    return JsonResponse(reply | {"logs": [entry["message"] for entry in shown], "logEntries": shown})


def exists(request: HttpRequest, caller: Caller, name: str) -> HttpResponseBase:
    snapshot = queries.own_snapshot(caller, name)
    found = snapshot.id if snapshot else images.get(caller, options.image_named(name)).name
    return JsonResponse({"templateID": found, "public": False})


def _parts(build_id: str) -> tuple[str, ...]:
    if not (match := _BUILD_ID.fullmatch(build_id)):
        raise NotFound(f'there is no build "{build_id[:100]}"')
    return match.groups()
