"""Accepts builds and pulls. Each gets a sandbox of its caller's, so the role, the gateway and the trail cover it."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from django.db import transaction
from django.db.models import Q

from appliance import schemas
from appliance.access import references
from appliance.access.callers import Caller, guarded
from appliance.catalog import build_logs, builder, image_jobs, images, pulls
from appliance.catalog.recipes import dockerfile, template
from appliance.errors import Conflict, Fault, Invalid, NotFound
from appliance.sandboxes import host, lifecycle, queries, specs, transitions
from appliance.sandboxes.models import Image, ImageJob, Kind, Upload
from appliance.sandboxes.states import State
from appliance.store import notifications
from appliance.store.transactions import write_lock

SECONDS = 3600

SANDBOX: dict[str, schemas.Schema] = {
    **{name: specs.COMMON[name] for name in ("profile", "secrets", "env", "vcpus", "memory_mib", "disk_mib")},
    "timeout": schemas.integer(description="Seconds for the steps and the saving. An hour, or the role's limit."),
}
BUILD = schemas.record(
    {
        "name": schemas.NAME,
        "dockerfile": {**schemas.STRING, "description": "The Dockerfile's text."},
        "context": {**specs.ID, "description": "An uploaded tar with the files that COPY reads. It is used up."},
        "build_args": specs.ENV,
        **SANDBOX,
    },
    ["name", "dockerfile"],
)
PULL = schemas.record({"name": schemas.NAME, "reference": pulls.REFERENCE, **SANDBOX}, ["name", "reference"])


@guarded
def from_dockerfile(caller: Caller, request: Mapping[str, Any]) -> ImageJob:
    """Make or replace an image by a Dockerfile."""
    recipe, base = check_dockerfile(caller, request, request.get("context", ""))
    return _queue(caller, "build", request, base, recipe)


@guarded
def check_dockerfile(caller: Caller, request: Mapping[str, Any], context: str = "any") -> tuple[dict[str, Any], Image]:
    """Return the recipe and its first image, or raise. Ask before sending a large context."""
    _check(caller, request, BUILD)
    parsed = dockerfile.Dockerfile(request["dockerfile"], request.get("build_args", {}))
    base = _base(caller, parsed.base, lambda why: Fault(why, dockerfile.FIELD, parsed.base_line))
    return parsed.recipe(base.config, context).document(), base


@guarded
def from_template(
    caller: Caller, id: str, request: Mapping[str, Any], start: str, steps: Sequence[Mapping[str, Any]]
) -> ImageJob:
    """Make or replace an image by the steps of an E2B template. The sizes in `request` are kept with the image."""
    _check(caller, request, schemas.record({"name": schemas.NAME, **SANDBOX}, ["name"]))
    base, prefix = _base(caller, start, lambda why: Fault(why, "from_image")), upload_key(request["name"], "")
    sent = Upload.objects.filter(owner=caller.account.pk, key__startswith=prefix).order_by("created_at")
    recipe = template.recipe(base.config, steps, {upload.key.removeprefix(prefix): upload.id for upload in sent})
    if sizes := {name: request[name] for name in ("vcpus", "memory_mib") if name in request}:
        recipe.settings["sizes"] = sizes
    return _queue(caller, "build", request, base, recipe.document(), id=id)


def upload_key(name: str, files_hash: str) -> str:
    return f"{name}/{files_hash}"


@guarded
def pull(caller: Caller, request: Mapping[str, Any]) -> ImageJob:
    """Make or replace an image from a registry."""
    _check(caller, request, PULL)
    recipe = pulls.recipe(request["reference"])
    return _queue(caller, "pull", request, Image.objects.get(name=images.BUILT_IN), recipe)


@guarded
def log(caller: Caller, id: str, offset: int = 0, wait: float = 0) -> tuple[ImageJob, list[dict[str, Any]]]:
    """Return a job and its log from `offset`, after waiting up to `wait` seconds for an entry or for the job's end."""
    deadline = time.monotonic() + min(wait, queries.LONGEST_WAIT)
    with notifications.watching(build_logs.topic(id), image_jobs.TOPIC) as pause:
        while True:
            job = images.job(caller, id)  # Read first: once it has ended, its log is complete.
            if not may_read_log(caller, job):
                raise NotFound(f"image job {job.id} has no log that you may read")
            entries, left = build_logs.read(job, offset), deadline - time.monotonic()
            if entries or job.ended_at or left <= 0:
                return job, entries
            pause(min(left, queries.RECHECK_SECONDS))
            caller.confirm()


def may_read_log(caller: Caller, job: ImageJob) -> bool:
    """Tell whether the job has a log, and the caller may see the work whose output that is."""
    return bool(job.kind) and queries.visible(caller, Kind.SANDBOX).filter(id=job.sandbox).exists()


def _check(caller: Caller, request: Mapping[str, Any], schema: schemas.Schema) -> None:
    caller.require("images.manage")
    schemas.validate(request, schema)
    images.check_name(caller, request["name"])
    caller.require("sandboxes.create")


def _base(caller: Caller, reference: str, fault: Callable[[str], Fault]) -> Image:
    """Find an image by its name, its digest, or the reference that it was imported as."""
    known, short = images.visible(caller), reference.removesuffix(":latest")
    imported = Q()
    for name in (reference, f"{short}:latest"):
        for origin in (f"imported {name}", f"imported docker.io/{name}", f"imported docker.io/library/{name}"):
            imported |= Q(origin=origin)
    for found in (known.filter(Q(name=short) | Q(digest=reference)), known.filter(imported).order_by("-created_at")):
        if candidates := list(found):
            return next((one for one in candidates if caller.role.may_use("image", one.name)), candidates[0])
    missing = references.missing("image", reference, known.values_list("name", flat=True))
    raise Invalid(faults=[fault(f"{missing} (a build pulls nothing; see `fumehood image import`)")])


def _queue(
    caller: Caller, kind: str, request: Mapping[str, Any], base: Image, recipe: dict[str, Any], **fields: Any
) -> ImageJob:
    name = request["name"]
    timeout = min(SECONDS, host.in_force(caller.role).limits["timeout"])
    asked = {"timeout": timeout, **{field: request[field] for field in SANDBOX if field in request}}
    needed = {step["upload"] for step in recipe["steps"] if "upload" in step} | {request.get("context", "")} - {""}
    _contexts(caller, needed)
    sandbox = lifecycle.create(caller, {**asked, "image": base.name, "labels": {"builds": name}})
    try:
        with write_lock(savepoint=True):
            images.check_name(caller, name)
            if sandbox.image_digest != base.digest:
                raise Conflict(f'image "{base.name}" was replaced just now; send the request again')
            if "id" in fields and ImageJob.objects.filter(id=fields["id"]).exists():
                raise Conflict("this build has been started already")
            contexts = _contexts(caller, needed)
            detail = {kind: recipe.get("reference") or base.name, "contexts": [one.sha256 for one in contexts]}
            fields.update(kind=kind, recipe=recipe, has_steps_left=True, sandbox=sandbox.id)
            job = images.queue(caller, name, detail, **fields)
            job.contexts.set(contexts)
            transaction.on_commit(builder.start_builds, robust=True)
    except BaseException:
        with write_lock():
            transitions.end(sandbox.id, State.DESTROYED, ended_by=caller.name, end_reason="its build was refused")
        raise
    return job


def _contexts(caller: Caller, ids: set[str]) -> list[Upload]:
    return [Upload.owned_by(caller.account.pk, id, "context") for id in sorted(ids)]
