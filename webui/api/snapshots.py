"""Routes for named snapshots."""

from django.urls import path
from rest_framework.serializers import CharField, ChoiceField

from appliance import schemas
from appliance.errors import Conflict
from appliance.sandboxes import snapshots
from appliance.sandboxes.models import Snapshot
from webui.api.base import PAGE_QUERY, Request, Response, View, describe, page, slot
from webui.api.replies import ModelReply, TextOrNull
from webui.api.work import FULL_WAIT, WAIT

FILTERS = {"owner": schemas.NAME, "sandbox": schemas.NAME, **PAGE_QUERY}


class SnapshotSerializer(ModelReply):
    owner = CharField(source="owner_name")
    state = ChoiceField([state for state in Snapshot.State.values if state != Snapshot.State.REMOVED])
    error = TextOrNull()

    class Meta:
        model = Snapshot
        fields = ["id", "name", "owner", "state", "error", "sandbox", "size_mib", "created_at"]
        fields += ["image", "image_digest", "vcpus", "memory_mib", "disk_mib"]


class Snapshots(View):
    @describe("List snapshots, newest first", query=FILTERS, reply=SnapshotSerializer(many=True))
    def get(self, request: Request) -> Response:
        """Without `work.view_all` or `audit.view`, only your own."""
        query, columns = self.query(FILTERS), {"owner": "owner_name", "sandbox": "sandbox"}
        filters = {column: query[name] for name, column in columns.items() if name in query}
        return page(request, query, snapshots.visible(request.caller).filter(**filters), self.show, "-number")

    @describe(
        "Save a sandbox's memory, processes and disk",
        body=snapshots.REQUEST,
        reply=SnapshotSerializer(),
        status=201,
        query=FULL_WAIT,
        needs=("sandboxes.create",),
    )
    def post(self, request: Request) -> Response:
        """Answers once it is `ready`, or after `wait` seconds while it is still `saving`."""
        seconds = self.query(FULL_WAIT)["wait"]
        with slot(request.caller):
            made = snapshots.settled(request.caller, snapshots.create(request.caller, self.body()).id, seconds)
        if made.state == Snapshot.State.FAILED:
            raise Conflict(f"{made} could not be saved: {made.error}")
        return self.reply(made, Location=f"{request.path}{made.id}/")


class OneSnapshot(View):
    @describe("Read a snapshot, or wait until it is saved", reply=SnapshotSerializer(), query={"wait": WAIT})
    def get(self, request: Request, id: str) -> Response:
        """One of your own can also be given by its name."""
        seconds, found = self.query({"wait": WAIT}).get("wait"), snapshots.get(request.caller, id)
        if not seconds:
            return self.reply(found)
        with slot(request.caller):
            return self.reply(snapshots.settled(request.caller, found.id, seconds))

    @describe("Remove a snapshot", status=204)
    def delete(self, request: Request, id: str) -> Response:
        """One of your own can also be given by its name. Another account's takes `work.contain`."""
        snapshots.remove(request.caller, id)
        return Response(status=204)


urlpatterns = [path("snapshots/", Snapshots.as_view()), path("snapshots/<str:id>/", OneSnapshot.as_view())]
