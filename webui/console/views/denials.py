"""The inbox of denied destinations: allow, mute or dismiss each."""

from django.http import HttpResponseBase
from django.urls import path, reverse

from appliance.access import references
from appliance.egress import inbox
from appliance.egress.models import BUILT_IN_PROFILES
from webui.console import flows, forms, paging, wording
from webui.console.navigation import NEEDS
from webui.console.pages import FORM, WRITE, Request, done, page, show


class RuleForm(forms.Form):
    rule = forms.text("Rule", required=True, code=True)


@page(*NEEDS["denials"])
def index(request: Request) -> HttpResponseBase:
    wanted = (request.GET.get("q") or request.GET.get("profile", "")).strip()
    found = inbox.groups(request.caller, before=paging.cursor(request), limit=paging.SIZE + 1, search=wanted)
    listed = paging.by_cursor(request, found, lambda group: group.last_event)
    return show(request, "denials", page=listed, wanted=wanted, built_in=BUILT_IN_PROFILES)


@page("profiles.manage", methods=FORM)
def allow(request: Request, id: int) -> HttpResponseBase:
    group = inbox.get(request.caller, id)
    form = RuleForm(flows.posted(request), initial={"rule": group.rule})
    form.fields["rule"].help_text = "The narrowest rule that covers these requests. Change it as you see fit."

    def action() -> HttpResponseBase:
        return _told(request, inbox.allow(request.caller, id, form.cleaned_data["rule"]), "allows")

    users = ", ".join(references.users_of("profile", group.profile, 8))
    effects = [
        f"The rule is added to the profile {group.profile}, and holds for running work within a second.",
        users and f"That profile is used by {users}.",
        group.note and f"A rule may not be enough: {group.note}.",
    ]
    return flows.ask(request, action, f"Allow {group.destination}?", "Allow", reverse("console:denials"), effects, form)


@page("profiles.manage", methods=FORM)
def mute(request: Request, id: int) -> HttpResponseBase:
    group = inbox.get(request.caller, id)
    form = RuleForm(flows.posted(request), initial={"rule": group.mute_rule})

    def action() -> HttpResponseBase:
        return _told(request, inbox.mute(request.caller, id, form.cleaned_data["rule"]), "mutes")

    effects = [
        "These requests are still denied and recorded.",
        f"They no longer show here, or count towards stopping work under the profile {group.profile}.",
    ]
    return flows.ask(request, action, f"Mute {group.destination}?", "Mute", reverse("console:denials"), effects, form)


def _told(request: Request, outcome: inbox.Outcome, verb: str) -> HttpResponseBase:
    also = f" ({wording.counted(outcome.cleared, 'row')} dealt with)" if outcome.cleared > 1 else ""
    response = done(request, f"The profile {outcome.profile} now {verb} {outcome.rule}{also}", "denials")
    flows.warn(request, outcome.warnings)
    return response


@page("profiles.manage", methods=WRITE)
def dismiss(request: Request, id: int) -> HttpResponseBase:
    inbox.dismiss(request.caller, id)
    return done(request, "Dismissed. It comes back if it is denied again.", "denials")


urlpatterns = [
    path("denials/", index, name="denials"),
    path("denials/<int:id>/allow/", allow, name="denial-allow"),
    path("denials/<int:id>/mute/", mute, name="denial-mute"),
    path("denials/<int:id>/dismiss/", dismiss, name="denial-dismiss"),
]
