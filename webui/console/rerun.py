"""Fills in the task form from an earlier task, and says where the new one would differ."""

import shlex
from collections.abc import Iterator
from typing import Any

from appliance.access import bounds, references
from appliance.access.callers import Caller
from appliance.audit.models import INDEXED, Event
from appliance.sandboxes import host, queries
from appliance.sandboxes.models import Image, Sandbox

SHELL = ["sh", "-c"]
_NAMED = 10


def initial(caller: Caller, task: Sandbox) -> dict[str, Any]:
    """Give the form's values. Those of variables may be credentials, so only the task's owner gets them back."""
    same = ("profile", "image", "secrets", "labels", "workdir", "root", *bounds.DEFAULT_SIZES)
    in_shell = task.command[:-1] == SHELL
    return {
        **{name: getattr(task, name) for name in same},
        "command": task.command[-1] if in_shell else shlex.join(task.command),
        "no_shell": not in_shell,
        "snapshot": task.from_snapshot if queries.own_snapshot(caller, task.from_snapshot) else "",
        "artifacts": task.artifact_globs,
        "env": task.env if queries.owns(caller, task) else {},
    }


def differences(caller: Caller, task: Sandbox) -> Iterator[str]:
    """Yield a sentence for each part of `task` that the form cannot carry over."""
    if task.env and not queries.owns(caller, task):
        yield f"Only {task.owner_name} may see the values of its variables. Enter them again: {_some([*task.env])}."
    if files := _input_files(task):
        yield f"Its input files are not carried over. Add them again: {_some(files)}."
    elif task.input_count:
        yield "Its input files are not carried over. Add them again."
    if task.from_snapshot and not queries.own_snapshot(caller, task.from_snapshot):
        yield f"It started from the snapshot {task.from_snapshot_name}, which is gone or is not yours."
    if task.stdin:
        yield "It was sent a standard input, which the console cannot send."
    for kind, names in (("profile", [task.profile]), ("image", [task.image]), ("secret", task.secrets)):
        known, then = references.names(kind), "It is left out." if kind == "secret" else "Choose another."
        for name in names:
            if not caller.role.may_use(kind, name):
                yield f"Your role may not use the {kind} {name}. {then}"
            elif name not in known:
                yield f"The {kind} {name} no longer exists. {then}"
    if Image.objects.filter(name=task.image).exclude(digest=task.image_digest).exists():
        yield f"The image {task.image} has been replaced since that task was submitted."
    for name in bounds.DEFAULT_SIZES:
        if getattr(task, name) > (most := host.in_force(caller.role).limits[name]):
            yield f"Its {name} of {getattr(task, name):,} is over your limit of {most:,}. Lower it."


def _input_files(task: Sandbox) -> list[str]:
    """List a task's input files. Their rows go soon after it ends, but the event of its start names them too."""
    if paths := list(task.inputs.values_list("path", flat=True)):
        return paths
    started = Event.objects.filter(INDEXED["sandbox"], sandbox=task.id, kind="task.started").order_by("id").first()
    return started.detail.get("files", []) if started else []


def _some(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (" and more" if len(names) > _NAMED else "")
