"""How the API shows what tasks and sandboxes have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from appliance import schemas
from appliance.sandboxes import queries, workspace
from appliance.sandboxes.models import Sandbox
from appliance.sandboxes.states import PHASES, State
from appliance.schemas import INTEGER, STRING, TIME, nullable
from webui.api.base import PAGE_QUERY, Request, Response, page, slot

FIELDS: dict[str, schemas.Schema] = {
    "id": STRING,
    "state": {"enum": State.values},
    "error": nullable(STRING),
    "ended_by": nullable({**STRING, "description": "Who cancelled or destroyed it, or suspended its owner."}),
    "end_reason": nullable({**STRING, "description": "The reason that they gave."}),
    "owner": STRING,
    "image": STRING,
    "image_digest": STRING,
    "profile": STRING,
    "secrets": {"type": "array", "items": STRING},
    "labels": {"type": "object"},
    "runtime": nullable(STRING),
    **dict.fromkeys(("vcpus", "memory_mib", "disk_mib", "timeout"), INTEGER),
    "created_at": TIME,
    **dict.fromkeys(("started_at", "ended_at", "deadline"), nullable(TIME)),
    "timings": schemas.record(dict.fromkeys(PHASES.values(), nullable({"type": "number"}))),
    "started_from": nullable({**STRING, "description": "pool, restore or boot"}),
}
WAIT = {"type": "number", "minimum": 0, "maximum": queries.LONGEST_WAIT, "description": "The most seconds to wait."}
FULL_WAIT = {"wait": {**WAIT, "default": queries.LONGEST_WAIT}}
LIST_QUERY = {**PAGE_QUERY, "state": FIELDS["state"], "owner": schemas.NAME, "profile": schemas.NAME}
LIST_QUERY |= {"q": queries.TEXT, "label": queries.LABELS}
WHY = schemas.record({"why": {"type": "string", "maxLength": 1000}})

_PLAIN = (
    *("id", "state", "image", "image_digest", "profile", "secrets", "labels", "vcpus", "memory_mib", "disk_mib"),
    *("timeout", "created_at", "started_at", "ended_at", "deadline"),
)


def show(sandbox: Sandbox) -> dict[str, Any]:
    return {
        **{name: getattr(sandbox, name) for name in _PLAIN},
        "owner": sandbox.owner_name,
        "error": (None if sandbox.ending else sandbox.error) or None,
        "runtime": sandbox.runtime or None,
        "started_from": sandbox.start_kind or None,
        "ended_by": sandbox.ended_by or None,
        "end_reason": sandbox.end_reason or None,
        "timings": sandbox.timings,
    }


def listing(request: Request, query: dict[str, Any], kind: str, shown: Any) -> Response:
    filters = {name: query.get(name, "") for name in ("state", "owner", "profile")}
    found = queries.search(request.caller, kind, text=query.get("q", ""), labels=query.get("label", ()), **filters)
    return page(request, query, found, shown, "-number", large_rows=True)


@contextmanager
def inside(request: Request, id: str) -> Iterator[workspace.Workspace]:
    """The caller's running sandbox. A guest may be slow to answer, so each call to it holds one of the slots."""
    with workspace.enter(request.caller, id) as space, slot(request.caller):
        yield space
