"""The images that VMs run: what is installed, uploading one, removing one."""

from collections import Counter
from datetime import timedelta

from django.contrib import messages
from django.http import HttpResponse, HttpResponseBase
from django.urls import path, reverse
from django.utils import timezone

from appliance import schemas, uploads
from appliance.access.models import Role
from appliance.catalog import images
from appliance.sandboxes.models import Sandbox
from appliance.sandboxes.states import UNFINISHED
from webui.api import reading
from webui.console import flows, paging, wording
from webui.console.navigation import NEEDS
from webui.console.pages import FORM, WRITE, Request, done, page, show
from webui.streams import slot

_NEWS = timedelta(hours=1)  # After that, a failure shows only in the list.


@page(*NEEDS["images"])
def index(request: Request) -> HttpResponseBase:
    listed, jobs = paging.by_name(request, list(images.visible(request.caller))), images.jobs(request.caller, 5)
    roles = list(Role.objects.order_by("name"))
    running = Counter(Sandbox.objects.filter(state__in=UNFINISHED).values_list("image", flat=True))
    rows = [
        (image, [role.name for role in roles if role.may_use("image", image.name)], running[image.name])
        for image in listed.rows
    ]
    news = next((job for job in jobs[:1] if not job.ended_at or timezone.now() - job.ended_at < _NEWS), None)
    context = {"rows": rows, "jobs": jobs, "news": news, "going": any(not job.ended_at for job in jobs)}
    return show(request, "images", page=listed, built_in=images.BUILT_IN, most=uploads.MAX_BYTES, **context)


@page("images.manage", methods=WRITE)
def upload(request: Request) -> HttpResponseBase:
    """Import an archive. The script asks with `check` first, since a browser hears no refusal while it sends."""
    caller, name, tag = request.caller, request.GET.get("name", "").strip(), request.GET.get("tag", "").strip()
    images.check_name(caller, name)
    schemas.validate(tag, images.TAG, "tag")
    if "check" not in request.GET:
        with slot(caller):
            content = flows.raw_body(request, uploads.MAX_BYTES, "an upload")
            archive = uploads.receive(caller, content, announced=reading.length(request))
        images.import_upload(caller, name, archive.id, tag)
        messages.success(request, f"Uploaded {wording.size(archive.size)} for the image {name}.")
    return HttpResponse(status=204)


@page("images.manage", methods=FORM)
def remove(request: Request, name: str) -> HttpResponseBase:
    image = images.get(request.caller, name)

    def action() -> HttpResponseBase:
        images.remove(request.caller, name)
        return done(request, f"Removed the image {name}.", "images")

    return flows.confirm(
        request,
        action,
        heading=f"Remove the image {name}?",
        button="Remove image",
        back=reverse("console:images"),
        effects=["Work that asks for it will be refused.", f"Its file of {wording.size(image.size)} is deleted."],
        obstacles=images.users(name)[:20],
    )


urlpatterns = [
    path("images/", index, name="images"),
    path("images/_upload/", upload, name="image-upload"),
    path("images/<name>/remove/", remove, name="image-remove"),
]
