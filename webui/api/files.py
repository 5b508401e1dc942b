"""sandboxes/ID/files/ and folders/: read, write, list, move and remove files in a sandbox."""

from datetime import UTC, datetime

from django.http import HttpResponseBase
from django.urls import path
from rest_framework.serializers import CharField, IntegerField, Serializer, SerializerMethodField

from appliance import schemas
from appliance.machines.guest import Entry
from appliance.sandboxes import specs
from webui import downloads
from webui.api import reading
from webui.api.base import Request, Response, View, describe
from webui.api.commands import USER
from webui.api.replies import TextOrNull
from webui.api.uploads import TAR, is_tar
from webui.api.work import inside

PLACE: dict[str, schemas.Schema] = {"path": {**specs.PATH, "x-required": True}, "user": USER}
MODE = {"type": "string", "pattern": "^[0-7]{3,4}$", "x-expects": "a mode in octal, such as 755"}
PUT_QUERY = {**PLACE, "mode": MODE, "tar": TAR}
LIST_QUERY = {**PLACE, "depth": schemas.integer(1, 100, default=1)}
MOVE = schemas.record({"path": specs.PATH, "to": specs.PATH, "user": USER}, ["path", "to"])
FOLDER = schemas.record({"path": specs.PATH, "user": USER}, ["path"])


class EntrySerializer(Serializer):
    path = CharField()
    name = CharField()
    kind = CharField()
    size = IntegerField()
    owner = CharField()
    group = CharField()
    mode = SerializerMethodField()
    modified = SerializerMethodField()
    link_target = TextOrNull()

    def get_mode(self, entry: Entry) -> str:
        return f"{entry.mode:04o}"

    def get_modified(self, entry: Entry) -> datetime:
        return datetime.fromtimestamp(entry.modified, UTC)


class Files(View):
    @describe("Read a file", query=PLACE, reply_type=downloads.BYTES)
    def get(self, request: Request, id: str) -> HttpResponseBase:
        with inside(request, id) as space:
            place = self.query(PLACE)
            transfer = space.get(**place)
        return downloads.of_pieces(request.caller, transfer, place["path"])

    @describe(
        "Write a file, or unpack a tar into a folder",
        query=PUT_QUERY,
        body_type=downloads.BYTES,
        reply=EntrySerializer(),
    )
    def put(self, request: Request, id: str) -> Response:
        with inside(request, id) as space:
            asked = self.query(PUT_QUERY)
            content = reading.chunks(request._request, space.sandbox.disk_mib << 20, "a file in this sandbox")
            where, user = asked["path"], asked.get("user")
            if is_tar(request, asked):
                space.unpack(where, content, user=user)
                return self.reply(space.stat(where, user=user))
            mode = int(asked["mode"], 8) if "mode" in asked else None
            return self.reply(space.put(where, content, user=user, mode=mode))

    @describe("Remove a file, or a folder with all that is in it", query=PLACE, status=204)
    def delete(self, request: Request, id: str) -> Response:
        with inside(request, id) as space:
            space.remove(**self.query(PLACE))
        return Response(status=204)


class Stat(View):
    @describe("Describe a file or a folder", query=PLACE, reply=EntrySerializer())
    def get(self, request: Request, id: str) -> Response:
        with inside(request, id) as space:
            return self.reply(space.stat(**self.query(PLACE)))


class Move(View):
    @describe("Move a file or a folder", body=MOVE, reply=EntrySerializer())
    def post(self, request: Request, id: str) -> Response:
        with inside(request, id) as space:
            asked = self.body(MOVE)
            return self.reply(space.move(asked["path"], asked["to"], user=asked.get("user")))


class Folders(View):
    @describe("List a folder", query=LIST_QUERY, reply=EntrySerializer(many=True))
    def get(self, request: Request, id: str) -> Response:
        with inside(request, id) as space:
            entries = space.listdir(**self.query(LIST_QUERY))
        return self.reply(entries)

    @describe("Make a folder", body=FOLDER, reply=EntrySerializer(), status=201)
    def post(self, request: Request, id: str) -> Response:
        with inside(request, id) as space:
            return self.reply(space.mkdir(**self.body(FOLDER)))


urlpatterns = [
    path("sandboxes/<str:id>/files/", Files.as_view()),
    path("sandboxes/<str:id>/files/stat/", Stat.as_view()),
    path("sandboxes/<str:id>/files/move/", Move.as_view()),
    path("sandboxes/<str:id>/folders/", Folders.as_view()),
]
