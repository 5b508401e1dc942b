"""sandboxes/ID/commands/: run, follow and steer commands in a sandbox."""

import signal
import time
from collections.abc import Iterator
from typing import Any

from django.http import HttpResponseBase
from django.urls import path
from rest_framework.serializers import BooleanField, CharField, IntegerField, Serializer

from appliance import schemas
from appliance.errors import Problem
from appliance.machines.guest import Exit
from appliance.sandboxes import specs, stdin, workspace
from appliance.sandboxes.workspace import Workspace
from appliance.schemas import BOOLEAN
from webui import downloads
from webui.api import reading, sse
from webui.api.base import Request, Response, View, describe, slot, stream
from webui.api.replies import TextOrNull, Texts
from webui.api.work import FULL_WAIT, WAIT, inside

MOST_REPLIED = 1 << 20

USER = {"type": "string", "minLength": 1, "maxLength": 64, "description": "A user of the image, such as `root`."}
SIZE = schemas.record({"columns": schemas.integer(1, 9999), "rows": schemas.integer(1, 9999)}, ["columns", "rows"])
START = schemas.record(
    {
        "command": specs.COMMAND,
        "env": specs.ENV,
        "workdir": specs.PATH,
        "user": USER,
        "timeout": schemas.integer(description="Seconds after which it is killed."),
        "background": {**BOOLEAN, "description": "Answer at once instead of waiting for the exit."},
        "stdin": {**BOOLEAN, "description": "Keep its standard input open."},
        "terminal": SIZE,
    },
    ["command"],
)
SIGNAL = schemas.record({"signal": {"enum": [known.name for known in signal.Signals]}}, ["signal"])
STDIN_QUERY: dict[str, schemas.Schema] = {
    "close": {**BOOLEAN, "default": False, "description": "End its input after these bytes."},
    "wait": {**WAIT, "description": "The most seconds to wait for it to read. The reply is then a 200."},
}
MOST_STDIN = 1 << 40


class EndingSerializer(Serializer):
    exit_code = IntegerField(source="exit.code", allow_null=True)
    timed_out = BooleanField(source="exit.timed_out", default=False)
    out_of_memory = BooleanField(
        source="exit.out_of_memory", default=False, allow_null=True, help_text="Null if the agent is too old to tell."
    )
    note = TextOrNull(help_text="What memory had to do with its end, in words.")


class CommandSerializer(EndingSerializer):
    id = CharField()
    pid = IntegerField(required=False)
    command = Texts(source="argv", required=False)
    user = CharField(required=False)


class ResultSerializer(CommandSerializer):
    stdout = CharField(required=False)
    stderr = CharField(required=False)
    truncated = BooleanField(required=False)


def _ending(space: Workspace, exit: Exit | None) -> dict[str, Any]:
    return {"exit": exit, "note": exit and exit.memory_note(space.sandbox.memory_mib)}


def _result(space: Workspace, command_id: str, seconds: float) -> dict[str, Any]:
    """The start of both streams as text, and the exit if it comes within `seconds`."""
    deadline = time.monotonic() + seconds
    streams, truncated = {"stdout": b"", "stderr": b""}, False
    for output in space.follow(command_id, until_exit=True):
        for name, data in (("stdout", output.stdout), ("stderr", output.stderr)):
            room = MOST_REPLIED - len(streams[name])
            streams[name] += data[:room]
            truncated |= output.truncated or len(data) > room
        if time.monotonic() >= deadline:
            break
    texts = {name: data.decode(errors="replace") for name, data in streams.items()}
    return {"id": command_id, **texts, "truncated": truncated, **_ending(space, output.exit)}


class Commands(View):
    @describe("List running commands, and the latest that ended", reply=CommandSerializer(many=True))
    def get(self, request: Request, id: str) -> Response:
        with inside(request, id) as space:
            return self.reply(vars(command) | _ending(space, command.exit) for command in space.commands())

    @describe("Run a command", body=START, reply=ResultSerializer(), status=201, query=FULL_WAIT)
    def post(self, request: Request, id: str) -> Response:
        """Answers with the exit and the first MiB of each stream as text. After `wait` seconds `exit_code` is null
        and the command runs on. `stream/` has the exact bytes."""
        with inside(request, id) as space:
            asked, seconds = self.body(START), self.query(FULL_WAIT)["wait"]
            size = asked.get("terminal")
            command = space.start(
                asked["command"],
                env=asked.get("env"),
                cwd=asked.get("workdir"),
                user=asked.get("user"),
                timeout=asked.get("timeout"),
                stdin=asked.get("stdin", False),
                terminal=(size["columns"], size["rows"]) if size else None,
            )
            result = {} if asked.get("background") else _result(space, command.id, seconds)
        return self.reply(vars(command) | _ending(space, command.exit) | result)


class One(View):
    @describe("Wait for a command's result", reply=ResultSerializer(), query=FULL_WAIT)
    def get(self, request: Request, id: str, command: str) -> Response:
        with inside(request, id) as space:
            return self.reply(_result(space, command, self.query(FULL_WAIT)["wait"]))


class Stream(View):
    @describe("Follow a command", reply_type=sse.TYPE, headers=sse.HEADERS)
    def get(self, request: Request, id: str, command: str) -> HttpResponseBase:
        """Server-sent events. `stdout` and `stderr` carry `{"base64": ...}`; the last is `end`, or `error` if the
        command can no longer be followed. Resume with `Last-Event-ID`."""
        space = workspace.enter(request.caller, id)
        return stream(request.caller, _events(space, command, sse.position(request)), sse.TYPE)


def _events(space: Workspace, command_id: str, offsets: list[int]) -> Iterator[str]:
    try:
        with space:
            for output in space.follow(command_id, offsets[0], offsets[1]):
                if output.stdout:
                    offsets[0] = output.stdout_offset
                    yield sse.output("stdout", output.stdout, offsets)
                if output.stderr:
                    offsets[1] = output.stderr_offset
                    yield sse.output("stderr", output.stderr, offsets)
                if output.exit:
                    ending = EndingSerializer(_ending(space, output.exit)).data
                    yield sse.event("end", {**ending, "truncated": output.truncated}, offsets)
                elif not (output.stdout or output.stderr):
                    yield sse.KEEPALIVE
    except Problem as error:
        yield sse.event("error", {"code": error.code, "detail": str(error)}, offsets)


class Stdin(View):
    @describe("Send input to a command", body_type=downloads.BYTES, status=204, query=STDIN_QUERY)
    def post(self, request: Request, id: str, command: str) -> Response:
        """Answers when the command has taken all of it. With `wait` the answer is `{"taken": N, "closed": false}`,
        and what comes after the first N bytes must be sent again."""
        with inside(request, id) as space:
            asked = self.query(STDIN_QUERY)
            return _feed(request, space.input_of(command, asked.get("wait")), asked)


class TaskStdin(View):
    @describe("Send input to a task", body_type=downloads.BYTES, status=204, query=STDIN_QUERY)
    def post(self, request: Request, id: str) -> Response:
        """For a task that was submitted with `stdin`. It waits for the task to start, and is otherwise like the
        route of a sandbox's command."""
        asked = self.query(STDIN_QUERY)
        target = stdin.of_task(request.caller, id, asked.get("wait"))
        with slot(request.caller):
            return _feed(request, target, asked)


def _feed(request: Request, target: stdin.Input, asked: dict[str, Any]) -> Response:
    sent = taken = 0
    for piece in reading.chunks(request._request, MOST_STDIN, "the input of one request"):
        if taken == sent:  # Once the time is up the rest is still read, since clients listen only after sending.
            taken += target.write(piece)
        sent += len(piece)
    closed = asked["close"] and taken == sent and target.close()
    return Response({"taken": taken, "closed": closed}) if "wait" in asked else Response(status=204)


class Signal(View):
    @describe("Send a signal to a command", body=SIGNAL, reply=schemas.record({"running": BOOLEAN}))
    def post(self, request: Request, id: str, command: str) -> Response:
        with inside(request, id) as space:
            return Response({"running": space.signal(command, signal.Signals[self.body(SIGNAL)["signal"]])})


class Resize(View):
    @describe("Resize a command's terminal", body=SIZE, status=204)
    def post(self, request: Request, id: str, command: str) -> Response:
        with inside(request, id) as space:
            space.resize(command, **self.body(SIZE))
        return Response(status=204)


urlpatterns = [
    path("tasks/<str:id>/stdin/", TaskStdin.as_view()),
    path("sandboxes/<str:id>/commands/", Commands.as_view()),
    path("sandboxes/<str:id>/commands/<str:command>/", One.as_view()),
    path("sandboxes/<str:id>/commands/<str:command>/stream/", Stream.as_view()),
    path("sandboxes/<str:id>/commands/<str:command>/stdin/", Stdin.as_view()),
    path("sandboxes/<str:id>/commands/<str:command>/signal/", Signal.as_view()),
    path("sandboxes/<str:id>/commands/<str:command>/resize/", Resize.as_view()),
]
