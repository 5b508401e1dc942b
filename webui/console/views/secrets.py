"""Secrets: where each may go and who may use it. A value is typed once and never shown."""

from functools import partial
from typing import Any

from django.http import HttpResponseBase
from django.urls import path, reverse

from appliance.access.permissions import ONE_SECRET, SOME_SECRET
from appliance.audit import summaries
from appliance.egress import secrets
from appliance.egress.models import Secret
from webui.console import flows, forms, paging, usage
from webui.console.navigation import NEEDS
from webui.console.pages import FORM, Request, done, page, show

_SCHEMES = {"bearer": "Bearer token", "basic": "Basic, with a username", "header": "A header that I name"}


class SecretForm(flows.Named):
    PLACES = {"auth": "auth_name"}

    value = forms.secret("Value", "It is sealed to the gateway's key, and never shown again.")
    send_to = forms.Lines(
        "Send to", "The only places that get it, one rule to a line.", "https://llm.corp.example/v1/", required=True
    )
    scheme = forms.choice("Sent as")
    auth_name = forms.text("Username or header", "Not needed for a bearer token.", code=True)
    env = forms.text(
        "Placeholder variable",
        "For clients that insist on a key: it gets a worthless one.",
        "OPENAI_API_KEY",
        code=True,
    )

    def __init__(self, request: Request, secret: Secret | None) -> None:
        super().__init__(request, secret)
        self.offer("scheme", _SCHEMES)
        if secret:
            self.fields["value"].required = False
            self.fields["value"].help_text = "Needed if you change where or how it is sent. Else leave it empty."

    def spread(self, document: dict[str, Any]) -> dict[str, Any]:
        scheme, _, name = document.get("auth", "bearer").partition(":")
        return {**document, "scheme": scheme, "auth_name": name}

    def clean(self) -> None:
        if self.cleaned_data.get("scheme") == "bearer" and self.is_typed("auth_name"):
            self.add_error("auth_name", 'a bearer token has no username or header; change "Sent as", or empty this')

    def document(self) -> dict[str, Any]:
        typed = self.cleaned_data
        auth = "bearer" if typed["scheme"] == "bearer" else f"{typed['scheme']}:{typed['auth_name']}"
        return {"auth": auth, **{field: typed[field] for field in ("description", "send_to", "env")}}


class Rotation(flows.Versioned):
    value = forms.secret("New value", "It is never shown again.")


@page(*NEEDS["secrets"])
def index(request: Request) -> HttpResponseBase:
    listed, used = paging.by_name(request, secrets.visible(request.caller)), summaries.secrets_last_used()
    return show(request, "secrets", page=listed, rows=[(secret, used.get(secret.name)) for secret in listed.rows])


@page(*NEEDS["secrets"])
def detail(request: Request, name: str) -> HttpResponseBase:
    caller = request.caller
    secret = secrets.get(caller, name)
    return show(
        request,
        "secret",
        secret=secret,
        may_set=caller.can(ONE_SECRET + name),
        last_used=summaries.secrets_last_used().get(name),
        reached=usage.reached(request, secret=name, verdict="allowed"),
        since=usage.since("secret", secret),
        roles=usage.roles_with("secret", name),
        others=list(secrets.uses("secret", name)),
        history=usage.history(caller, secret.subject),
    )


@page("secrets.manage", methods=FORM)
def edit(request: Request, name: str = "") -> HttpResponseBase:
    secret = flows.edited(request, name, partial(secrets.get, request.caller))
    form = SecretForm(request, secret)

    def save() -> HttpResponseBase:
        arguments, value = form.arguments(), form.cleaned_data["value"] or None
        # With no new value, voiding the old one would take it from running work.
        change = secrets.save(request.caller, *arguments, value, keep_value=True)
        response = done(
            request, flows.outcome(change) if change or not value else "Saved the value.", "secret", arguments[0]
        )
        flows.warn(request, change.warnings)
        return response

    return flows.fill(request, form, save, "secret_form", secret=secret)


@page(SOME_SECRET, methods=FORM)
def rotate(request: Request, name: str) -> HttpResponseBase:
    request.caller.require_secret(name)
    secret = secrets.get(request.caller, name)
    form = Rotation.of(request, secret)

    def action() -> HttpResponseBase:
        secrets.set_value(request.caller, name, form.cleaned_data["value"], form.cleaned_data["version"])
        response = done(request, f"The secret {name} has its new value.", "secret", name)
        flows.warn(request, secrets.value_warnings(form.cleaned_data["value"]))
        return response

    verb = "Rotate" if secret.has_value else "Set"
    back = reverse("console:secret", args=[name])
    effects = []
    if secret.has_value:
        effects = [
            f"{secret.value_set_by} set its value on {secret.value_set_at:%Y-%m-%d at %H:%M:%S} UTC.",
            "Running work sends the new value within a second. The old one is gone.",
        ]
    return flows.ask(request, action, f"{verb} the secret {name}", f"{verb} value", back, effects, form)


@page("secrets.manage", methods=FORM)
def delete(request: Request, name: str) -> HttpResponseBase:
    secret = secrets.get(request.caller, name)
    effects = ["Its value is destroyed, and cannot be had back.", "It stays valid wherever it was issued."]
    back = reverse("console:secret", args=[name])
    return flows.delete(request, secret, lambda seen: secrets.delete(request.caller, name, seen), effects, back)


urlpatterns = [
    path("secrets/", index, name="secrets"),
    path("secrets/_new/", edit, name="secret-new"),
    path("secrets/<name>/", detail, name="secret"),
    path("secrets/<name>/edit/", edit, name="secret-edit"),
    path("secrets/<name>/rotate/", rotate, name="secret-rotate"),
    path("secrets/<name>/delete/", delete, name="secret-delete"),
]
