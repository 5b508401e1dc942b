"""Routes for the site file as a whole, and for the sections of settings."""

from typing import Any

from django.http import HttpResponse
from django.urls import URLPattern, path

from appliance import schemas
from appliance.access.changes import Change
from appliance.schemas import BOOLEAN, INTEGER, STRING
from appliance.site import apply, export, reader, sections, writer
from webui.api import reading
from webui.api.base import Request, Response, View, describe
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
_CHANGE = schemas.complete(
    {
        "subject": STRING,
        "action": {"type": "string", "enum": ["created", "changed"]},
        "before": {"type": ["object", "null"]},
        "after": {"type": "object"},
        "diff": {"type": "array", "items": STRING},
        "note": STRING,
    }
)
OUTCOME = schemas.complete(
    {
        "applied": BOOLEAN,
        "changes": {"type": "array", "items": _CHANGE},
        "unchanged": INTEGER,
        "omitted": {
            "type": "object",
            "additionalProperties": {"type": "array", "items": STRING},
            "description": "By section, the entries that stay although the file leaves them out.",
        },
        "warnings": WARNINGS,
        "check_token": STRING,
    }
)


def _show(change: Change) -> dict[str, Any]:
    sides = (change.before, change.after)
    if not change.subject.startswith("site:"):
        sides = (writer.brief(change.before or {}), writer.brief(change.after))
    fields = {name: getattr(change, name) for name in ("subject", "action", "before", "after", "note")}
    return {**fields, "diff": writer.diff(*sides)}


class Apply(View):
    @describe("Apply a site file", body=apply.SCHEMA, body_type=YAML, query=OPTIONS, reply=OUTCOME)
    def post(self, request: Request) -> Response:
        """All of it or nothing; what it omits is kept. Send the file's bytes as they are. JSON is YAML too."""
        options = self.query(OPTIONS)
        data = b"".join(reading.chunks(request._request, reader.LARGEST, "a site file"))
        request.caller.confirm()
        # An empty token, such as a script's unset variable, must not count as none.
        token = options.get("check_token", "" if "check_token" in request.query_params else None)
        outcome = apply.apply(request.caller, data, options["check"], token)
        shown = [_show(change) for change in outcome if change]
        return Response(
            {
                "applied": not options["check"],
                "changes": shown,
                "unchanged": len(outcome.changes) - len(shown),
                "omitted": outcome.omitted,
                "warnings": list(map(str, outcome.warnings)),
                "check_token": outcome.token,
            }
        )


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

        @describe(f"Replace the section {name}", body=body, reply=reply)
        def put(self, request: Request) -> Response:
            request.caller.require("site.manage")
            return show(sections.save(request.caller, name, **self.body(body)).after)

    return path(f"site/{name}/", Section.as_view())


urlpatterns = [
    path("site/apply/", Apply.as_view()),
    path("site/export/", Export.as_view()),
    *map(_section, sections.SECTIONS),
]
