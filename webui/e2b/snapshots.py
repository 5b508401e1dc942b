"""The SDKs' snapshots. They start from one by giving its id or its name as the template."""

from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse

from appliance import schemas
from appliance.access.callers import Caller
from appliance.errors import NotFound, Problem, Unavailable
from appliance.sandboxes import queries, snapshots
from appliance.sandboxes.models import Snapshot
from appliance.schemas import STRING, integer, record
from webui.api import reading
from webui.e2b import options, sandboxes
from webui.e2b.waking import WAIT_SECONDS
from webui.streams import slot

_LIST = {
    "sandboxID": STRING,
    "name": STRING,
    "limit": integer(1, 1000, default=100),
    "nextToken": integer(0, schemas.LARGEST_NUMBER),
}


def _show(snapshot: Snapshot) -> dict[str, Any]:
    return {"snapshotID": snapshot.id, "names": [] if snapshot.name == snapshot.id else [snapshot.name]}


def create(request: HttpRequest, caller: Caller, id: str) -> HttpResponseBase:
    """A name that is used again passes to the new snapshot, as it does on E2B."""
    asked = options.accepted(sandboxes.body(request, caller), record({"name": schemas.NAME}))
    with slot(caller):
        made = snapshots.create(caller, {**asked, "sandbox": sandboxes.alive(caller, id).id, "replace": True})
        made = snapshots.settled(caller, made.id, WAIT_SECONDS)
    if made.state == Snapshot.State.SAVING:
        raise Unavailable(f"snapshot {made.id} is still being saved; list_snapshots will show it once it is")
    if made.state != Snapshot.State.READY:
        raise Problem(f"the snapshot could not be saved: {made.error}")
    return JsonResponse(_show(made), status=201)


def listing(request: HttpRequest, caller: Caller) -> HttpResponseBase:
    """Only the caller's own that it can start from, newest first."""
    query = reading.query(request.GET, _LIST)
    columns = {"sandboxID": "sandbox", "name": "name", "nextToken": "number__lt"}
    filters = {column: query[name] for name, column in columns.items() if name in query}
    found = queries.own_snapshots(caller).filter(state=Snapshot.State.READY, **filters).order_by("-number")
    page = list(found[: query["limit"] + 1])
    headers = {"X-Next-Token": str(page[-2].number)} if len(page) > query["limit"] else {}
    return JsonResponse([_show(one) for one in page[: query["limit"]]], safe=False, headers=headers)


def delete(request: HttpRequest, caller: Caller, id: str) -> HttpResponseBase:
    if found := queries.own_snapshot(caller, id):
        snapshots.remove(caller, found.id)
        return HttpResponse(status=204)
    raise NotFound(queries.no_snapshot(caller, id))
