"""Acting on recorded traffic: the denial inbox, replay, and unused rules."""

from dataclasses import asdict

from django.urls import path

from appliance import schemas
from appliance.access import changes
from appliance.audit import times
from appliance.egress import inbox, profiles, replay
from appliance.errors import Invalid, nearest
from appliance.schemas import BOOLEAN, INTEGER, STRING, TIME
from appliance.site import apply, reader
from webui.api import reading
from webui.api.base import PAGE_QUERY, Request, Response, View, cut_page, describe, page_of
from webui.api.events import FILTERS, NAMES, cursor_of

_LIST = {
    **PAGE_QUERY,
    "profile": {**STRING, "description": "Only this profile's denials."},
    "q": {**STRING, "description": "Words, each part of the destination, the profile's name or an agent's."},
}
_GROUP = schemas.record(
    {
        **dict.fromkeys(("id", "count", "last_event"), INTEGER),
        **dict.fromkeys(("profile", "destination", "host", "rule", "mute_rule", "note"), STRING),
        **dict.fromkeys(("first", "last"), TIME),
        **dict.fromkeys(("agents", "reasons"), NAMES),
    }
)
_RULE = schemas.record({"rule": {**STRING, "description": "Instead of the suggested rule."}})
_ADDED = schemas.record({"profile": STRING, "added": NAMES, "cleared": INTEGER, "warnings": NAMES})
_CHANGED = schemas.record(
    {
        **dict.fromkeys(("profile", "method", "url", "before", "after", "reason", "rule"), STRING),
        **dict.fromkeys(("count", "last_event"), INTEGER),
        "last": TIME,
        "agents": NAMES,
    }
)
_REPLAY = schemas.record(
    {
        **dict.fromkeys(("newly_allowed", "newly_denied"), INTEGER),
        "were_allowed": {**INTEGER, "description": "Those of `newly_allowed` that were allowed at the time."},
        "were_denied": {**INTEGER, "description": "Those of `newly_denied` that were denied at the time."},
        "complete": BOOLEAN,
        "changes": schemas.array(_CHANGED),
    }
)
_UNUSED = schemas.record({"allow": NAMES, "deny": NAMES, "since": schemas.nullable(TIME)})
_SINCE = {"since": FILTERS["since"]}


class Denials(View):
    @describe("List denied requests, by profile and destination", query=_LIST, reply=page_of(_GROUP))
    def get(self, request: Request) -> Response:
        query = self.query(_LIST)
        limit = query["limit"]
        found = inbox.groups(request.caller, query.get("profile", ""), cursor_of(query), limit + 1, query.get("q", ""))
        return cut_page(request, found, limit, asdict, "last_event")


class OneDenial(View):
    @describe("Read a group of denials", reply=_GROUP)
    def get(self, request: Request, id: int) -> Response:
        return Response(asdict(inbox.get(request.caller, id)))


class Allow(View):
    @describe("Add a rule that allows a group of denials", body=_RULE, reply=_ADDED)
    def post(self, request: Request, id: int) -> Response:
        """The suggestion widens as more is denied, so send the rule that you were shown. Agents are refused.

        A rule for another scheme, host or port is refused. `cleared` counts the groups that the rule dealt with.
        """
        return _added(inbox.allow(request.caller, id, self.body(_RULE).get("rule", "")))


class Mute(View):
    @describe("Keep denying a destination, but out of the inbox", body=_RULE, reply=_ADDED)
    def post(self, request: Request, id: int) -> Response:
        return _added(inbox.mute(request.caller, id, self.body(_RULE).get("rule", "")))


class Dismiss(View):
    @describe("Take a group off the list until it is denied again", status=204)
    def post(self, request: Request, id: int) -> Response:
        inbox.dismiss(request.caller, id)
        return Response(status=204)


def _added(outcome: inbox.Outcome) -> Response:
    added = [outcome.rule] if outcome.is_new else []
    return Response(
        {"profile": outcome.profile, "added": added, "cleared": outcome.cleared, "warnings": outcome.warnings}
    )


class Replay(View):
    @describe("Try unsaved rules on the recorded requests", body=profiles.SCHEMA, reply=_REPLAY)
    def post(self, request: Request, name: str) -> Response:
        """The body is the profile as it would be saved, or as `application/yaml` a site file that has it."""
        if "yaml" not in request.content_type:
            return Response(asdict(replay.replay(request.caller, name, self.body())))
        request.caller.require("config.view", "profiles.manage")  # Before the work of reading YAML.
        source = reader.read(b"".join(reading.chunks(request._request, reader.LARGEST, "a site file")), apply.SCHEMA)
        try:
            entries = source.document.get("profiles") or {}
            schemas.validate(entries, apply.SCHEMA["properties"]["profiles"], "profiles")
            if name not in entries:
                raise Invalid(f'the file has no profile "{name}"{nearest(name, entries)}', field="profiles")
            with changes.within(schemas.place("profiles", name)):
                return Response(asdict(replay.replay(request.caller, name, entries[name])))
        except Invalid as error:
            raise source.locate(error) from None


class UnusedRules(View):
    @describe("List the rules that have decided no request", query=_SINCE, reply=_UNUSED)
    def get(self, request: Request, name: str) -> Response:
        since = self.query(_SINCE).get("since")
        return Response(
            asdict(replay.unused_rules(request.caller, name, times.parse(since, "since") if since else None))
        )


urlpatterns = [
    path("denials/", Denials.as_view()),
    path("denials/<int:id>/", OneDenial.as_view()),
    path("denials/<int:id>/allow/", Allow.as_view()),
    path("denials/<int:id>/mute/", Mute.as_view()),
    path("denials/<int:id>/dismiss/", Dismiss.as_view()),
    path("profiles/<str:name>/replay/", Replay.as_view()),
    path("profiles/<str:name>/unused-rules/", UnusedRules.as_view()),
]
