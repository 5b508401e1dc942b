"""The files that were sent ahead of tasks and image imports: listing them, and deleting one."""

from django.http import HttpResponseBase
from django.urls import path, reverse

from appliance import uploads
from appliance.sandboxes.models import Upload
from webui.console import flows, paging, wording
from webui.console.pages import FORM, Request, done, page, show


@page(*uploads.SENDERS, *uploads.VIEWERS)
def index(request: Request) -> HttpResponseBase:
    listed = paging.by_number(request, uploads.visible(request.caller).order_by("-created_at", "id"))
    return show(request, "uploads", section="tasks", page=listed, quota=uploads.quota(), hours=Upload.KEPT_HOURS)


@page(*uploads.SENDERS, "work.contain", methods=FORM)
def delete(request: Request, id: str) -> HttpResponseBase:
    upload = uploads.find(request.caller, id)

    def action() -> HttpResponseBase:
        uploads.delete(request.caller, id)
        return done(request, f"Deleted the upload {id}.", "uploads")

    return flows.confirm(
        request,
        action,
        heading=f"Delete the upload {id}?",
        button="Delete upload",
        back=reverse("console:uploads"),
        effects=[f"Its file of {wording.size(upload.size)} is deleted.", "A task that names it will be refused."],
        obstacles=uploads.users(upload),
    )


urlpatterns = [path("uploads/", index, name="uploads"), path("uploads/<id>/delete/", delete, name="upload-delete")]
