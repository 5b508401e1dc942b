"""Tasks: the list, the form that submits one, and the page that follows one."""

import shlex
from typing import Any

from django import forms as django_forms
from django.conf import settings
from django.http import HttpResponseBase
from django.shortcuts import redirect
from django.urls import path

from appliance import uploads
from appliance.errors import Invalid
from appliance.sandboxes import outputs, queries, submission
from appliance.sandboxes.models import Kind, Sandbox
from webui import downloads
from webui.console import flows, forms, paging, rerun, timeline, wording
from webui.console import work as shared
from webui.console.navigation import NEEDS
from webui.console.pages import FORM, Request, page, show

SHOWN_BYTES = 64 << 10
_FILES_MIB = (settings.DATA_UPLOAD_MAX_MEMORY_SIZE >> 20) // 2


class ManyFiles(django_forms.FileInput):
    allow_multiple_selected = True


class TaskForm(shared.WorkForm):
    command = django_forms.CharField(
        label="Command",
        help_text="It runs in a new VM, and may have several lines.",
        widget=django_forms.Textarea({**forms.CODE, "rows": 4, "placeholder": "python3 --version"}),
    )
    no_shell = forms.switch(
        "Run without a shell", "The words, with their quotes removed, are the program and its arguments."
    )
    attached = django_forms.Field(
        label="Input files",
        help_text=f"Put in the working folder. Up to {_FILES_MIB} MiB; the command line takes larger ones.",
        required=False,
        widget=ManyFiles({"data-most": _FILES_MIB << 20}),
    )
    artifacts = forms.Lines("Artifacts", "Files to keep when it ends, one pattern to a line.", "out/**")
    workdir = forms.text("Working folder", example="/home/user", code=True)
    root = forms.switch("Run as root", "Inside the VM only. It gains no more egress.")

    def argv(self) -> list[str]:
        line = self.cleaned_data["command"].replace("\r\n", "\n")
        try:
            return shlex.split(line) if self.cleaned_data["no_shell"] else [*rerun.SHELL, line]
        except ValueError as error:
            raise Invalid(f"it cannot be split into arguments: {str(error).lower()}", field="command") from None

    def request_like(self, earlier: Sandbox | None) -> dict[str, Any]:
        """Give the request. What was not edited is taken from `earlier`, since a text box alters some text."""
        spec = {**self.request(), **self.given("artifacts", "workdir", "root")}
        if earlier:
            kept = [name for name in ("artifacts", "workdir", "labels") if name in spec and not self.is_edited(name)]
            spec |= {name: self.initial[name] for name in kept}
            if not self.is_edited("command") and self.cleaned_data["no_shell"] == self.initial["no_shell"]:
                return {**spec, "command": earlier.command}
        return {**spec, "command": self.argv()}


@page(*NEEDS["tasks"])
def index(request: Request) -> HttpResponseBase:
    return shared.listing(request, Kind.TASK, "tasks")


@page("tasks.submit", methods=FORM)
def new(request: Request) -> HttpResponseBase:
    like = request.GET.get("like")
    earlier = queries.get(request.caller, Kind.TASK, like) if like else None
    form = TaskForm(request, **(rerun.initial(request.caller, earlier) if earlier else {}))

    def submit() -> HttpResponseBase:
        spec = form.request_like(earlier)
        spec["files"] = [
            {"path": file.name, "upload": uploads.receive(request.caller, file.chunks(), announced=file.size).id}
            for file in form.cleaned_data["attached"] or ()
        ]
        return redirect("console:task", submission.submit(request.caller, spec).id)

    differences = list(rerun.differences(request.caller, earlier)) if earlier else []
    return flows.fill(request, form, submit, "task_form", earlier=earlier, differences=differences)


@page(*NEEDS["tasks"])
def detail(request: Request, id: str) -> HttpResponseBase:
    task = queries.get(request.caller, Kind.TASK, id)
    return show(
        request,
        "task",
        work=task,
        going=shared.is_changing(task),
        may_end=shared.may_end(request, task),
        streams=[] if task.outputs_pruned else [_tail(task, stream) for stream in outputs.STREAMS],
        artifacts=paging.by_number(request, task.artifacts),
        timeline=timeline.of(request, task),
    )


def _tail(task: Sandbox, stream: str) -> dict[str, Any]:
    size = outputs.size_of(task, stream)
    data = outputs.read(task, stream, max(size - SHOWN_BYTES, 0), SHOWN_BYTES)
    return {"name": stream, "size": size, "shown": len(data), "text": wording.output(data)}


@page(*NEEDS["tasks"], methods=FORM)
def cancel(request: Request, id: str) -> HttpResponseBase:
    effects = ["Its egress is cut at once, and its VM is destroyed.", "Its output and artifacts so far are kept."]
    return shared.end(request, Kind.TASK, id, "Cancel", effects)


@page(*NEEDS["tasks"])
def output(request: Request, id: str, stream: str) -> HttpResponseBase:
    file = outputs.open_stream(queries.get(request.caller, Kind.TASK, id), stream)
    return downloads.of_file(request.caller, file, f"{id}-{stream}.txt")


@page(*NEEDS["tasks"])
def artifact(request: Request, id: str) -> HttpResponseBase:
    name = request.GET.get("path", "")
    file = outputs.open_artifact(request.caller, queries.get(request.caller, Kind.TASK, id), name)
    return downloads.of_file(request.caller, file, name)


urlpatterns = [
    path("tasks/", index, name="tasks"),
    path("tasks/_new/", new, name="task-new"),
    path("tasks/<id>/", detail, name="task"),
    path("tasks/<id>/cancel/", cancel, name="task-cancel"),
    path("tasks/<id>/artifact/", artifact, name="task-artifact"),
    *(path(f"tasks/<id>/{name}/", output, {"stream": name}, name=f"task-{name}") for name in outputs.STREAMS),
]
