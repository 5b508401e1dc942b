"""Named snapshots: listing them, saving one of a sandbox, and removing one."""

from django.http import HttpResponseBase
from django.urls import path, reverse

from appliance.sandboxes import host, lifecycle, queries, snapshots
from appliance.sandboxes.models import Snapshot
from webui.console import flows, forms, paging, wording
from webui.console.navigation import NEEDS
from webui.console.pages import FORM, Request, done, page, show


class SnapshotForm(forms.Form):
    name = forms.text("Name", required=True, example="with-dependencies")
    replace = forms.switch("Replace my snapshot of this name, if I have one")


@page(*NEEDS["sandboxes"])
def index(request: Request) -> HttpResponseBase:
    caller = request.caller
    listed = paging.by_number(request, snapshots.visible(caller).order_by("-number"))
    quota = {"held": queries.saved_mib(caller.account.pk), "most": host.in_force(caller.role).limits["paused_mib"]}
    saving = any(one.state == Snapshot.State.SAVING for one in listed.rows)
    return show(request, "snapshots", section="sandboxes", page=listed, saving=saving, **quota)


@page("sandboxes.create", methods=FORM)
def new(request: Request, id: str) -> HttpResponseBase:
    lifecycle.own(request.caller, id)
    form = SnapshotForm(flows.posted(request))

    def action() -> HttpResponseBase:
        made = snapshots.create(request.caller, {"sandbox": id, **form.given("name", "replace")})
        return done(request, f"Saving the sandbox {id[:8]} as {made.name}.", "snapshots")

    effects = [
        "Its memory, processes and files are saved, and you can start sandboxes and tasks from them.",
        "The sandbox goes on, but its open connections break.",
    ]
    back = reverse("console:sandbox", args=[id])
    return flows.ask(request, action, f"Snapshot the sandbox {id[:8]}", "Save snapshot", back, effects, form)


@page(*NEEDS["sandboxes"], methods=FORM)
def remove(request: Request, id: str) -> HttpResponseBase:
    found = snapshots.get_to_remove(request.caller, id)

    def action() -> HttpResponseBase:
        snapshots.remove(request.caller, found.id)
        return done(request, f"Removed the snapshot {found.name}.", "snapshots")

    whose = "" if found.owner_id == request.caller.account.pk else f"It belongs to {found.owner_name}."
    freed = f"Its {wording.size(found.size_mib << 20)} of memory and files are deleted."
    return flows.confirm(
        request,
        action,
        heading=f"Remove the snapshot {found.name}?",
        button="Remove snapshot",
        back=reverse("console:snapshots"),
        effects=[whose, freed, "Work that started from it goes on."],
    )


urlpatterns = [
    path("snapshots/", index, name="snapshots"),
    path("sandboxes/<id>/snapshot/", new, name="snapshot-new"),
    path("snapshots/<id>/remove/", remove, name="snapshot-remove"),
]
