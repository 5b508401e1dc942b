"""Links to the ports of one's own sandbox, and the page by which a signed-in visitor follows one."""

from typing import Any

from django.contrib.auth.signals import user_logged_out
from django.dispatch import receiver
from django.http import HttpResponseBase
from django.urls import path, reverse

from appliance.ports import links, names
from appliance.sandboxes import lifecycle
from appliance.sandboxes.states import State
from webui.console import flows, forms
from webui.console.pages import FORM, WRITE, Request, done, page, show, show_once
from webui.console.views.sandboxes import standing
from webui.links import address_of

_LIFETIMES = {"600": "10 minutes", "3600": "1 hour", "28800": "8 hours", "86400": "1 day", "604800": "7 days"}


class LinkForm(forms.Form):
    port = forms.number("Port", required=True)
    expires_in = forms.choice("Works for")
    signed_in = forms.switch("Only for people who are signed in")


@page("ports.open", methods=FORM)
def ports(request: Request, id: str) -> HttpResponseBase:
    sandbox = lifecycle.own(request.caller, id)
    form = LinkForm(flows.posted(request), initial={"expires_in": links.USUAL_SECONDS})
    form.offer("expires_in", _LIFETIMES)
    context = {"tab": "ports", **standing(request, sandbox)}

    def make() -> HttpResponseBase:
        given = form.cleaned_data
        asked = {"expires_in": int(given["expires_in"]), "signed_in": given["signed_in"]}
        link, key = links.create(request.caller, id, given["port"], asked)
        back = reverse("console:sandbox-ports", args=[id])
        return show_once(request, "sandbox_link", back, link=link, url=address_of(request, link, key), **context)

    offered = bool(names.domain()) and sandbox.state == State.RUNNING
    listed = {"links": links.of_sandbox(request.caller, id), "domain": names.domain(), "offered": offered}
    return flows.fill(request, form, make, "sandbox_ports", **listed, **context)


@page("ports.open", methods=WRITE)
def unlink(request: Request, id: str) -> HttpResponseBase:
    links.revoke(request.caller, id, request.GET.get("link", ""))
    return done(request, "Revoked the link. The visits that came by it have ended.", "sandbox-ports", id)


@page()
def visit(request: Request) -> HttpResponseBase:
    """Say whose page lies ahead. A redirect would be blocked, since a sign-in form may lead to no other origin."""
    link, url = links.ticket(request.caller, request.GET.get("key", ""))
    return show(request, "visit", link=link, url=url)


@receiver(user_logged_out)
def _end_visits(user: Any, **_: Any) -> None:
    if user:
        links.end_sessions(user)


urlpatterns = [
    path("sandboxes/<id>/ports/", ports, name="sandbox-ports"),
    path("sandboxes/<id>/ports/revoke/", unlink, name="sandbox-unlink"),
    path("visit/", visit, name="visit"),
]
