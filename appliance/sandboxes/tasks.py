"""Accepts tasks."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from django.db import transaction

from appliance import schemas
from appliance.access import bounds
from appliance.access.callers import Caller, guarded
from appliance.errors import Conflict, Fault, Invalid, TooMany
from appliance.sandboxes import host, requests, transitions, uploads, work
from appliance.sandboxes.models import InputFile, Kind, Sandbox
from appliance.sandboxes.states import State

IDEMPOTENCY_KEY = {"type": "string", "maxLength": 255}


@guarded
def submit(caller: Caller, request: Mapping[str, Any], idempotency_key: str = "") -> Sandbox:
    """Queue a task. With the key and the request of an earlier one, return that one."""
    caller.require("tasks.submit")
    schemas.validate(request, requests.TASK)
    schemas.validate(idempotency_key, IDEMPOTENCY_KEY, "Idempotency-Key")
    if not request["command"][0]:
        raise Invalid(faults=[Fault("the program's name is empty", "command[0]")])
    request_hash = hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()

    with transaction.atomic():
        if idempotency_key and (earlier := _earlier(caller, idempotency_key, request_hash)):
            return earlier
        task = requests.build(caller, Kind.TASK, request)
        inputs = [_input(caller, file, f"files[{index}]") for index, file in enumerate(request.get("files", ()))]
        host.require_open()
        _require_place_in_queue(caller)

        task.idempotency_key, task.request_hash = idempotency_key, request_hash
        task.command, task.artifact_globs = request["command"], request.get("artifacts", [])
        task.workdir, task.root = request.get("workdir", ""), request.get("root", False)
        task.save()
        for file in inputs:
            file.sandbox = task
        InputFile.objects.bulk_create(inputs)
        detail = {"command": requests.shortened(task.command), "root": task.root, **requests.summary(task)}
        caller.record("task.submitted", **task.event_fields, detail=detail)
        transaction.on_commit(lambda: transitions.announce(task))
    return task


def _require_place_in_queue(caller: Caller) -> None:
    most = bounds.limit(caller.role, "queued", host.limits()) or 0
    if work.count_own(caller, Kind.TASK, State.QUEUED) >= most:
        raise TooMany(f'"{caller.name}" is at its limit of {most} queued tasks; submit this one when some have started')


def _earlier(caller: Caller, key: str, request_hash: str) -> Sandbox | None:
    keyed = Sandbox.objects.exclude(idempotency_key="")  # Spelled out so that the partial index serves.
    task = keyed.filter(owner=caller.account.pk, idempotency_key=key).first()
    if task and task.request_hash != request_hash:
        raise Conflict(f"this Idempotency-Key was used for task {task.id}, with another body", field="Idempotency-Key")
    return task


def _input(caller: Caller, file: Mapping[str, str], field: str) -> InputFile:
    if ("text" in file) == ("upload" in file):
        raise Invalid(faults=[Fault("needs either `text` or `upload`", field)])
    upload = uploads.get(caller, file["upload"], f"{field}.upload") if "upload" in file else None
    if not (upload and upload.is_tar) and file["path"].rpartition("/")[2] in ("", ".", ".."):
        raise Invalid(faults=[Fault("names a folder; give the file's own name too", f"{field}.path")])
    return InputFile(path=file["path"], text=file.get("text", ""), upload=upload)
