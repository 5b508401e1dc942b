"""Creates and revokes the tokens of an agent, a user or oneself."""

from django.contrib import messages
from django.http import HttpResponseBase
from django.shortcuts import redirect
from django.urls import path

from appliance.access import changes, tokens
from appliance.access.models import Account
from webui.console import accounts, flows, forms
from webui.console.pages import FORM, Request, page


class TokenForm(forms.Form):
    label = forms.text("Label", "Where it will be used, so that you know it later.")
    days = forms.choice("Expires", required=False)


@page(methods=FORM)
def new(request: Request, name: str) -> HttpResponseBase:
    if name != request.caller.name:
        request.caller.require("access.manage")
    account = changes.find(Account.objects.all(), name, "agent or user")
    form = TokenForm(flows.posted(request), initial={"days": "90"})
    form.offer("days", {"1": "In a day", "30": "In 30 days", "90": "In 90 days", "365": "In a year", "": "Never"})

    def action() -> HttpResponseBase:
        seconds = int(form.cleaned_data["days"] or 0) * 86400 or None
        return accounts.show_token(request, *tokens.create(request.caller, name, form.cleaned_data["label"], seconds))

    back = accounts.address(request.caller, account)
    effects = [f"Whoever has it can do all that the role {account.role.name} permits."]
    return flows.ask(request, action, f"New token for {name}", "Create token", back, effects, form)


@page(methods=FORM)
def revoke(request: Request, id: str) -> HttpResponseBase:
    token = tokens.get(request.caller, id)
    if token.account_id != request.caller.account.pk:
        request.caller.require("access.manage")
    back = accounts.address(request.caller, token.account)

    def action() -> HttpResponseBase:
        tokens.revoke(request.caller, id)
        messages.success(request, f"Revoked the token {id}.")
        return redirect(back)

    used = (
        f"It was last used on {token.last_used_at:%Y-%m-%d at %H:%M} UTC."
        if token.last_used_at
        else "It was never used."
    )
    effects = [
        f"Programs that act as {token.account.name} with it are refused at once, and their open streams end.",
        "Work that it started runs on.",
        used,
    ]
    heading = f"Revoke the token {token.label or id}?"
    return flows.confirm(request, action, heading=heading, button="Revoke token", back=back, effects=effects)


urlpatterns = [
    path("account/tokens/new/<name>/", new, name="token-new"),
    path("account/tokens/<id>/revoke/", revoke, name="token-revoke"),
]
