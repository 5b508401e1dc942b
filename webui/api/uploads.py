"""uploads/: a file or a tar that a task will be given."""

from django.urls import path

from appliance import schemas
from appliance.errors import Invalid
from appliance.sandboxes import uploads
from appliance.schemas import BOOLEAN, INTEGER, STRING
from webui import downloads
from webui.api import reading
from webui.api.base import Request, Response, View, describe, slot

FIELDS = {"id": STRING, "size": INTEGER, "sha256": STRING, "tar": BOOLEAN}
TAR = {**BOOLEAN, "description": "The body is a tar to unpack. The type application/x-tar says the same."}


def is_tar(request: Request, query: dict[str, bool]) -> bool:
    return query.get("tar", request.content_type.partition(";")[0].strip().lower() == "application/x-tar")


class Uploads(View):
    @describe(
        "Upload a file or a tar",
        body_type=downloads.BYTES,
        query={"tar": TAR},
        reply=schemas.complete(FIELDS),
        status=201,
    )
    def post(self, request: Request) -> Response:
        """The body is the content, at most 1 GiB. A tar may be compressed, and is unpacked only inside the guest."""
        tar = is_tar(request, self.query({"tar": TAR}))
        if request.content_type.lower().startswith("multipart/"):
            raise Invalid("send the file's own bytes as the body, not a form; with curl, --data-binary @FILE")
        content = reading.chunks(request._request, uploads.MAX_BYTES, "an upload")
        with slot(request.caller):
            upload = uploads.receive(request.caller, content, is_tar=tar)
        return Response({"id": upload.id, "size": upload.size, "sha256": upload.sha256, "tar": tar}, status=201)


urlpatterns = [path("uploads/", Uploads.as_view())]
