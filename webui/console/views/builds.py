"""Building an image from a Dockerfile, pulling one from a registry, and the log of either."""

from collections import deque
from typing import Any

from django import forms as django_forms
from django.http import HttpResponseBase
from django.shortcuts import redirect
from django.urls import path

from appliance.catalog import build_logs, builds
from appliance.egress import grants
from appliance.errors import Fault
from webui.console import flows, forms
from webui.console.navigation import NEEDS
from webui.console.pages import FORM, Request, page, show

SHOWN_LINES = 2000


class _InSandbox(forms.Form):
    name = forms.text("Name", "An image of this name is replaced.", required=True, code=True)
    profile = forms.choice("Profile", "What its sandbox may reach.", required=False)
    secrets = forms.several("Secrets")

    def __init__(self, request: Request) -> None:
        super().__init__(flows.posted(request))
        role = request.caller.role
        self.offer(
            "profile", [one for one in grants.profile_names() if role.may_use("profile", one)], "Your role's default"
        )
        self.offer("secrets", [one for one in grants.secret_names() if role.may_use("secret", one)])
        self.order_fields(["name", "dockerfile", "reference"])

    def request(self) -> dict[str, Any]:
        return self.given(*self.fields)


class Build(_InSandbox):
    TITLE, BUTTON = "Build an image", "Build"

    dockerfile = django_forms.CharField(
        label="Dockerfile",
        help_text="FROM an image that is here, then RUN, ENV, ARG, WORKDIR and USER. COPY needs the command line.",
        strip=False,
        widget=django_forms.Textarea({**forms.CODE, "rows": 10, "placeholder": "FROM base", "data-editor": True}),
    )

    def place(self, fault: Fault) -> None:
        if not fault.line:
            return super().place(fault)
        self.add_error("dockerfile", forms.LineError(forms.Line(fault.line, ""), fault.message))


class Pull(_InSandbox):
    TITLE, BUTTON = "Pull an image", "Pull"

    reference = forms.text(
        "Image", "The profile must allow GET and HEAD there.", "registry.corp.example/team/tools:1.4", True, True
    )


@page("images.manage", methods=FORM)
def make(request: Request, pulls: bool) -> HttpResponseBase:
    form, begin = (Pull(request), builds.pull) if pulls else (Build(request), builds.from_dockerfile)
    return flows.fill(
        request, form, lambda: redirect("console:image-job", begin(request.caller, form.request()).id), "image_form"
    )


@page(*NEEDS["images"])
def job(request: Request, id: str) -> HttpResponseBase:
    found, _ = builds.log(request.caller, id)
    lines = deque((entry["text"] for entry in build_logs.read(found, 0, None)), SHOWN_LINES)
    return show(request, "image_job", job=found, log="\n".join(lines), going=not found.ended_at)


urlpatterns = [
    path("images/_build/", make, {"pulls": False}, name="image-build"),
    path("images/_pull/", make, {"pulls": True}, name="image-pull"),
    path("images/_jobs/<id>/", job, name="image-job"),
]
