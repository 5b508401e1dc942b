"""Acting on recorded traffic: the denial inbox, replay, and unused rules."""

from django.urls import path
from rest_framework.serializers import CharField, IntegerField, Serializer, SerializerMethodField

from appliance import schemas
from appliance.access import changes
from appliance.audit import times
from appliance.egress import inbox, profiles, replay
from appliance.errors import Invalid, nearest
from appliance.schemas import STRING
from appliance.site import apply, reader
from webui.api import reading
from webui.api.base import PAGE_QUERY, Request, Response, View, cut_page, describe
from webui.api.events import FILTERS, cursor_of
from webui.api.replies import DataclassReply, Texts

_LIST = {
    **PAGE_QUERY,
    "profile": {**STRING, "description": "Only this profile's denials."},
    "q": {**STRING, "description": "Words, each part of the destination, the profile's name or an agent's."},
}
_RULE = schemas.record({"rule": {**STRING, "description": "Instead of the suggested rule."}})
_SINCE = {"since": FILTERS["since"]}


class DenialSerializer(DataclassReply):
    dataclass = inbox.Group


class AddedSerializer(Serializer):
    profile = CharField()
    added = SerializerMethodField()
    cleared = IntegerField()
    warnings = Texts()

    def get_added(self, outcome: inbox.Outcome) -> list[str]:
        return [outcome.rule] if outcome.is_new else []


class ChangedRequestSerializer(DataclassReply):
    dataclass = replay.Changed


class ReplaySerializer(DataclassReply):
    dataclass = replay.Replay
    were_allowed = IntegerField(help_text="Those of `newly_allowed` that were allowed at the time.")
    were_denied = IntegerField(help_text="Those of `newly_denied` that were denied at the time.")
    changes = ChangedRequestSerializer(many=True)


class UnusedRulesSerializer(DataclassReply):
    dataclass = replay.Unused


class Denials(View):
    @describe("List denied requests, by profile and destination", query=_LIST, reply=DenialSerializer(many=True))
    def get(self, request: Request) -> Response:
        query = self.query(_LIST)
        limit = query["limit"]
        found = inbox.groups(request.caller, query.get("profile", ""), cursor_of(query), limit + 1, query.get("q", ""))
        return cut_page(request, found, limit, self.show, "last_event")


class OneDenial(View):
    @describe("Read a group of denials", reply=DenialSerializer())
    def get(self, request: Request, id: int) -> Response:
        return self.reply(inbox.get(request.caller, id))


class Allow(View):
    @describe("Add a rule that allows a group of denials", body=_RULE, reply=AddedSerializer())
    def post(self, request: Request, id: int) -> Response:
        """The suggestion widens as more is denied, so send the rule that you were shown. Agents are refused.

        A rule for another scheme, host or port is refused. `cleared` counts the groups that the rule dealt with.
        """
        return self.reply(inbox.allow(request.caller, id, self.body(_RULE).get("rule", "")))


class Mute(View):
    @describe("Keep denying a destination, but out of the inbox", body=_RULE, reply=AddedSerializer())
    def post(self, request: Request, id: int) -> Response:
        return self.reply(inbox.mute(request.caller, id, self.body(_RULE).get("rule", "")))


class Dismiss(View):
    @describe("Take a group off the list until it is denied again", status=204)
    def post(self, request: Request, id: int) -> Response:
        inbox.dismiss(request.caller, id)
        return Response(status=204)


class Replay(View):
    @describe("Try unsaved rules on the recorded requests", body=profiles.SCHEMA, reply=ReplaySerializer())
    def post(self, request: Request, name: str) -> Response:
        """The body is the profile as it would be saved, or as `application/yaml` a site file that has it."""
        if "yaml" not in request.content_type:
            return self.reply(replay.replay(request.caller, name, self.body()))
        request.caller.require("config.view", "profiles.manage")  # Before the work of reading YAML.
        source = reader.read(b"".join(reading.chunks(request._request, reader.LARGEST, "a site file")), apply.SCHEMA)
        try:
            entries = source.document.get("profiles") or {}
            schemas.validate(entries, apply.SCHEMA["properties"]["profiles"], "profiles")
            if name not in entries:
                raise Invalid(f'the file has no profile "{name}"{nearest(name, entries)}', field="profiles")
            with changes.within(schemas.place("profiles", name)):
                return self.reply(replay.replay(request.caller, name, entries[name]))
        except Invalid as error:
            raise source.locate(error) from None


class UnusedRules(View):
    @describe("List the rules that have decided no request", query=_SINCE, reply=UnusedRulesSerializer())
    def get(self, request: Request, name: str) -> Response:
        since = self.query(_SINCE).get("since")
        return self.reply(replay.unused_rules(request.caller, name, times.parse(since, "since") if since else None))


urlpatterns = [
    path("denials/", Denials.as_view()),
    path("denials/<int:id>/", OneDenial.as_view()),
    path("denials/<int:id>/allow/", Allow.as_view()),
    path("denials/<int:id>/mute/", Mute.as_view()),
    path("denials/<int:id>/dismiss/", Dismiss.as_view()),
    path("profiles/<str:name>/replay/", Replay.as_view()),
    path("profiles/<str:name>/unused-rules/", UnusedRules.as_view()),
]
