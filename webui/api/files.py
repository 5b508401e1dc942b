"""sandboxes/ID/files/ and folders/: read, write, list, move and remove files in a sandbox."""

from datetime import UTC, datetime
from typing import Any

from django.http import HttpResponseBase
from django.urls import path

from appliance import schemas
from appliance.machines.guest import Entry
from appliance.sandboxes import specs
from appliance.schemas import INTEGER, STRING
from webui import downloads
from webui.api import reading
from webui.api.base import Request, Response, View, describe, only_page, page_of
from webui.api.commands import USER
from webui.api.uploads import TAR, is_tar
from webui.api.work import inside

ENTRY = schemas.record(
    {
        **dict.fromkeys(("path", "name", "kind", "mode", "owner", "group"), STRING),
        "size": INTEGER,
        "modified": schemas.TIME,
        "link_target": schemas.nullable(STRING),
    }
)
PLACE: dict[str, schemas.Schema] = {"path": {**specs.PATH, "x-required": True}, "user": USER}
MODE = {"type": "string", "pattern": "^[0-7]{3,4}$", "x-expects": "a mode in octal, such as 755"}
PUT_QUERY = {**PLACE, "mode": MODE, "tar": TAR}
LIST_QUERY = {**PLACE, "depth": schemas.integer(1, 100, default=1)}
MOVE = schemas.record({"path": specs.PATH, "to": specs.PATH, "user": USER}, ["path", "to"])
FOLDER = schemas.record({"path": specs.PATH, "user": USER}, ["path"])


def show(entry: Entry) -> dict[str, Any]:
    return {
        **{name: getattr(entry, name) for name in ("path", "name", "kind", "size", "owner", "group")},
        "mode": f"{entry.mode:04o}",
        "modified": datetime.fromtimestamp(entry.modified, UTC),
        "link_target": entry.link_target or None,
    }


class Files(View):
    @describe("Read a file", query=PLACE, reply_type=downloads.BYTES)
    def get(self, request: Request, id: str) -> HttpResponseBase:
        with inside(request, id) as space:
            place = self.query(PLACE)
            transfer = space.get(**place)
        return downloads.of_pieces(request.caller, transfer, place["path"])

    @describe("Write a file, or unpack a tar into a folder", query=PUT_QUERY, body_type=downloads.BYTES, reply=ENTRY)
    def put(self, request: Request, id: str) -> Response:
        with inside(request, id) as space:
            asked = self.query(PUT_QUERY)
            content = reading.chunks(request._request, space.sandbox.disk_mib << 20, "a file in this sandbox")
            where, user = asked["path"], asked.get("user")
            if is_tar(request, asked):
                space.unpack(where, content, user=user)
                return Response(show(space.stat(where, user=user)))
            mode = int(asked["mode"], 8) if "mode" in asked else None
            return Response(show(space.put(where, content, user=user, mode=mode)))

    @describe("Remove a file, or a folder with all that is in it", query=PLACE, status=204)
    def delete(self, request: Request, id: str) -> Response:
        with inside(request, id) as space:
            space.remove(**self.query(PLACE))
        return Response(status=204)


class Stat(View):
    @describe("Describe a file or a folder", query=PLACE, reply=ENTRY)
    def get(self, request: Request, id: str) -> Response:
        with inside(request, id) as space:
            return Response(show(space.stat(**self.query(PLACE))))


class Move(View):
    @describe("Move a file or a folder", body=MOVE, reply=ENTRY)
    def post(self, request: Request, id: str) -> Response:
        with inside(request, id) as space:
            asked = self.body(MOVE)
            return Response(show(space.move(asked["path"], asked["to"], user=asked.get("user"))))


class Folders(View):
    @describe("List a folder", query=LIST_QUERY, reply=page_of(ENTRY))
    def get(self, request: Request, id: str) -> Response:
        with inside(request, id) as space:
            entries = space.listdir(**self.query(LIST_QUERY))
        return only_page(map(show, entries))

    @describe("Make a folder", body=FOLDER, reply=ENTRY, status=201)
    def post(self, request: Request, id: str) -> Response:
        with inside(request, id) as space:
            return Response(show(space.mkdir(**self.body(FOLDER))), status=201)


urlpatterns = [
    path("sandboxes/<str:id>/files/", Files.as_view()),
    path("sandboxes/<str:id>/files/stat/", Stat.as_view()),
    path("sandboxes/<str:id>/files/move/", Move.as_view()),
    path("sandboxes/<str:id>/folders/", Folders.as_view()),
]
