"""The two routes that every kind of configuration object has: its list, and one of it by name."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from django.urls import URLPattern, path

from appliance import schemas
from appliance.access.callers import Caller
from appliance.access.changes import NEW, Change
from appliance.errors import Fault, Invalid
from webui.api.base import PAGE_QUERY, Request, Response, View, cut_page, describe, page_of

VERSION = schemas.integer(0, 2**32, description="The version that you read. If it has moved since, the answer is 409.")
NOTICE = {"type": "string", "description": "Empty, unless it was so already: it then says who was first."}
WARNINGS: schemas.Schema = {
    "type": "array",
    "items": schemas.STRING,
    "description": "What is accepted, but is probably a mistake.",
}


@dataclass(frozen=True)
class Resource:
    """`schema` is its entry in site.yaml, and `shown` the attributes that replies add to that."""

    noun: str
    schema: schemas.Schema
    shown: Mapping[str, schemas.Schema]
    visible: Callable[[Caller], Iterable[Any]]
    get: Callable[[Caller, str], Any]
    save: Callable[[Caller, str, dict[str, Any], int | None], Change]
    delete: Callable[[Caller, str, int | None], Change]

    @property
    def facts(self) -> dict[str, schemas.Schema]:
        return {
            **self.shown,
            "created_at": schemas.nullable(schemas.TIME),
            "updated_at": schemas.nullable(schemas.TIME),
        }

    @property
    def reply(self) -> schemas.Schema:
        fields = {name: schema for name, schema in self.schema["properties"].items() if not schema.get("writeOnly")}
        fields = {"name": schemas.NAME, **fields, "version": VERSION, **self.facts}
        return schemas.complete(fields)

    @property
    def saved_reply(self) -> schemas.Schema:
        return {**self.reply, "properties": {**self.reply["properties"], "warnings": WARNINGS}}

    def body(self, *required: str, **more: schemas.Schema) -> schemas.Schema:
        # What was read can be sent back as it is, so the fields that only replies have are taken and ignored.
        ignored = {name: {"description": "Ignored."} for name in (*self.facts, "warnings", "notice")}
        return schemas.record({"name": schemas.NAME, **self.schema["properties"], **more, **ignored}, required)

    def show(self, item: Any) -> dict[str, Any]:
        facts = {name: getattr(item, name) for name in self.facts}
        if item.pk is None:  # Built in.
            facts.update(created_at=None, updated_at=None)
        return {"name": item.name, **item.document, "version": item.version, **facts}

    def saved(self, item: Any, warnings: Iterable[Fault]) -> dict[str, Any]:
        """Without warnings, the reply to a save is the same as that to a read."""
        said = list(map(str, warnings))
        return {**self.show(item), "warnings": said} if said else self.show(item)

    def store(self, caller: Caller, name: str, body: dict[str, Any], version: int | None) -> Response:
        if body.get("name", name) != name:
            raise Invalid(faults=[Fault(f"differs from the address; a {self.noun} cannot be renamed", "name")])
        document = {field: value for field, value in body.items() if field in self.schema["properties"]}
        change = self.save(caller, name, document, version)
        return Response(self.saved(self.get(caller, name), change.warnings), 201 if change.action == "created" else 200)


def routes(resource: Resource, permission: str) -> list[URLPattern]:
    """The services check `permission` too; asking first gives a 403 before any complaint about the body."""
    saving = partial(describe, reply=resource.saved_reply, needs=(permission,))
    noun, reply, required = resource.noun, resource.reply, resource.schema.get("required", ())
    new, whole, part = (
        resource.body("name", *required),
        resource.body(*required, version=VERSION),
        resource.body(version=VERSION),
    )

    class Many(View):
        @describe(f"List the {noun}s", query=PAGE_QUERY, reply=page_of(reply))
        def get(self, request: Request) -> Response:
            query = self.query(PAGE_QUERY)
            after, limit = query.get("cursor", ""), query["limit"]
            items = sorted((item for item in resource.visible(request.caller) if item.name > after), key=str)
            return cut_page(request, items, limit, resource.show, "name")

        @saving(f"Create one {noun}", body=new, status=201)
        def post(self, request: Request) -> Response:
            body = self.body(new)
            return resource.store(request.caller, body["name"], body, NEW)

    class One(View):
        @describe(f"Read one {noun}", reply=reply)
        def get(self, request: Request, name: str) -> Response:
            return Response(resource.show(resource.get(request.caller, name)))

        @saving(f"Create or replace one {noun}", body=whole, status=(200, 201))
        def put(self, request: Request, name: str) -> Response:
            body = self.body(whole)
            return resource.store(request.caller, name, body, body.get("version"))

        @saving(f"Replace some fields of one {noun}", body=part)
        def patch(self, request: Request, name: str) -> Response:
            body, item = self.body(part), resource.get(request.caller, name)
            return resource.store(request.caller, name, item.document | body, body.get("version", item.version))

        @describe(f"Delete one {noun}", query={"version": VERSION}, status=204)
        def delete(self, request: Request, name: str) -> Response:
            resource.delete(request.caller, name, self.query({"version": VERSION}).get("version"))
            return Response(status=204)

    return [path(f"{noun}s/", Many.as_view()), path(f"{noun}s/<str:name>/", One.as_view())]
