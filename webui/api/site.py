"""Routes for the site file as a whole, and for the sections of settings."""

from typing import Any

from django.http import HttpResponse
from django.urls import URLPattern, path
from rest_framework.serializers import (
    BooleanField,
    CharField,
    ChoiceField,
    DictField,
    IntegerField,
    Serializer,
    SerializerMethodField,
)

from appliance import schemas
from appliance.access.changes import Change
from appliance.site import apply, export, reader, sections, writer
from webui.api import reading
from webui.api.base import Request, Response, View, describe
from webui.api.replies import Plain, Texts
from webui.api.resources import VERSION, WARNINGS

YAML = "application/yaml"
OPTIONS = {
    "check": {"type": "boolean", "default": False, "description": "Only say what would change."},
    "check_token": {
        "type": "string",
        "maxLength": 100,
        "description": "From the reply to a check. If the change would be any other than it showed, the answer is 409.",
    },
}


class ChangeSerializer(Serializer):
    subject = CharField()
    action = ChoiceField(["created", "changed"])
    before = Plain({"type": ["object", "null"]})
    after = Plain({"type": "object"})
    note = CharField()
    diff = SerializerMethodField()

    def get_diff(self, change: Change) -> list[str]:
        if change.subject.startswith("site:"):
            return writer.diff(change.before, change.after)
        return writer.diff(writer.brief(change.before or {}), writer.brief(change.after))


class OutcomeSerializer(Serializer):
    applied = BooleanField()
    changes = ChangeSerializer(many=True)
    unchanged = IntegerField()
    omitted = DictField(child=Texts(), help_text="By section, the entries that stay although the file leaves them out.")
    warnings = Texts(help_text=WARNINGS["description"])
    check_token = CharField(source="token")


class Apply(View):
    @describe("Apply a site file", body=apply.SCHEMA, body_type=YAML, query=OPTIONS, reply=OutcomeSerializer())
    def post(self, request: Request) -> Response:
        """All of it or nothing; what it omits is kept. Send the file's bytes as they are. JSON is YAML too."""
        options = self.query(OPTIONS)
        data = b"".join(reading.chunks(request._request, reader.LARGEST, "a site file"))
        request.caller.confirm()
        # An empty token, such as a script's unset variable, must not count as none.
        token = options.get("check_token", "" if "check_token" in request.query_params else None)
        outcome = apply.apply(request.caller, data, options["check"], token)
        changes = [change for change in outcome if change]
        unchanged = len(outcome.changes) - len(changes)
        return self.reply(vars(outcome) | {"applied": not options["check"], "changes": changes, "unchanged": unchanged})


class Export(View):
    @describe("Write the configuration as a site file", reply=apply.SCHEMA, reply_type=YAML)
    def get(self, request: Request) -> HttpResponse:
        return HttpResponse(export.export(request.caller), content_type=f"{YAML}; charset=utf-8")


def _section(name: str) -> URLPattern:
    fields = {"value": sections.SECTIONS[name].schema, "version": VERSION}
    body, reply = schemas.record(fields, required=["value"]), schemas.complete(fields)

    def show(value: dict[str, Any]) -> Response:
        return Response({"value": value, "version": sections.version_of(value)})

    class Section(View):
        @describe(f"Read the section {name}", reply=reply)
        def get(self, request: Request) -> Response:
            return show(sections.get(request.caller, name))

        @describe(f"Replace the section {name}", body=body, reply=reply, needs=("site.manage",))
        def put(self, request: Request) -> Response:
            return show(sections.save(request.caller, name, **self.body(body)).after)

    return path(f"site/{name}/", Section.as_view())


urlpatterns = [
    path("site/apply/", Apply.as_view()),
    path("site/export/", Export.as_view()),
    *map(_section, sections.SECTIONS),
]
