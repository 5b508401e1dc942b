"""uploads/: a file or a tar that a task will be given."""

from django.urls import path
from rest_framework.serializers import BooleanField

from appliance import schemas, uploads
from appliance.errors import Invalid
from appliance.sandboxes.models import Upload
from appliance.schemas import BOOLEAN
from webui import downloads
from webui.api import reading
from webui.api.base import PAGE_QUERY, Request, Response, View, describe, page, slot
from webui.api.replies import ModelReply, TextOrNull

FILTERS = {"owner": schemas.NAME, **PAGE_QUERY}
TAR = {**BOOLEAN, "description": "The body is a tar to unpack. The type application/x-tar says the same."}


def is_tar(request: Request, query: dict[str, bool]) -> bool:
    return query.get("tar", request.content_type.partition(";")[0].strip().lower() == "application/x-tar")


class UploadSerializer(ModelReply):
    tar = BooleanField(source="is_tar")
    owner = TextOrNull(source="owner.name")
    in_use = BooleanField(help_text="An unfinished task or import needs it.")

    class Meta:
        model = Upload
        fields = ["id", "size", "sha256", "created_at"]


class Uploads(View):
    @describe("List uploads", query=FILTERS, reply=UploadSerializer(many=True))
    def get(self, request: Request) -> Response:
        """Without `work.view_all`, `work.contain` or `audit.view`, only your own."""
        query, found = self.query(FILTERS), uploads.visible(request.caller)
        if "owner" in query:
            found = found.filter(owner__name=query["owner"])
        return page(request, query, found, self.show, "id")

    @describe(
        "Upload a file or a tar", body_type=downloads.BYTES, query={"tar": TAR}, reply=UploadSerializer(), status=201
    )
    def post(self, request: Request) -> Response:
        """The body is the content, at most 1 GiB. A tar may be compressed, and is unpacked only inside the guest."""
        tar = is_tar(request, self.query({"tar": TAR}))
        if request.content_type.lower().startswith("multipart/"):
            raise Invalid("send the file's own bytes as the body, not a form; with curl, --data-binary @FILE")
        content = reading.chunks(request._request, uploads.MAX_BYTES, "an upload")
        with slot(request.caller):
            upload = uploads.receive(request.caller, content, is_tar=tar, announced=reading.length(request._request))
        return self.reply(uploads.find(request.caller, upload.id))


class One(View):
    @describe("Read an upload's record", reply=UploadSerializer())
    def get(self, request: Request, id: str) -> Response:
        return self.reply(uploads.find(request.caller, id))

    @describe("Delete an upload that no unfinished work needs", status=204)
    def delete(self, request: Request, id: str) -> Response:
        """Another account's takes `work.contain`."""
        uploads.delete(request.caller, id)
        return Response(status=204)


urlpatterns = [path("uploads/", Uploads.as_view()), path("uploads/<str:id>/", One.as_view())]
