"""process.Process: commands and terminals, which the SDKs name by their process id."""

import base64
import signal
from collections.abc import Iterator
from typing import Any

from django.urls import path

from appliance.errors import Invalid, NotFound
from appliance.machines.guest import MAX_OUTPUT_BYTES, Command, Exit
from appliance.sandboxes import requests
from appliance.schemas import BOOLEAN, STRING, array, integer, record
from webui.e2b import rpc
from webui.e2b.errors import DeadlineExceeded
from webui.e2b.rpc import Call, Message

_SIGNALS = {"SIGNAL_SIGTERM": signal.SIGTERM, "SIGNAL_SIGKILL": signal.SIGKILL}
_TRUNCATED = f"\nfumehood: some output was dropped; {MAX_OUTPUT_BYTES >> 20} MiB of each stream are kept\n".encode()

TAG = {"type": "string", "maxLength": 256}
SELECTOR = record({"pid": integer(1, 2**32), "tag": TAG}, minProperties=1)
PTY = record({"size": record({"cols": integer(1, 9999), "rows": integer(1, 9999)}, ["cols", "rows"])}, ["size"])
INPUT = record({"stdin": STRING, "pty": STRING})
CONFIG = record(
    {"cmd": requests.PATH, "args": array(requests.ARGUMENT, 4095), "envs": requests.ENV, "cwd": STRING}, ["cmd"]
)
START = record({"process": CONFIG, "pty": PTY, "tag": TAG, "stdin": BOOLEAN}, ["process"])


def _selecting(**more: Any) -> dict[str, Any]:
    return record({"process": SELECTOR, **more}, ["process", *more])


def start(call: Call, message: Message) -> Iterator[Message]:
    config, size = message["process"], message.get("pty", {}).get("size")
    command = call.space.start(
        [config["cmd"], *config.get("args", ())],
        env=config.get("envs"),
        cwd=config.get("cwd") or None,
        user=call.user,
        timeout=call.timeout,
        stdin=message.get("stdin", True),  # SDKs from before this field expect it open.
        terminal=(size["cols"], size["rows"]) if size else None,
        tag=message.get("tag", ""),
    )
    yield from _follow(call, command)


def connect(call: Call, message: Message) -> Iterator[Message]:
    yield from _follow(call, _find(call, message["process"], running=False))


def _follow(call: Call, command: Command) -> Iterator[Message]:
    yield {"event": {"start": {"pid": command.pid}}}
    out, err = ("pty", "pty") if command.terminal else ("stdout", "stderr")
    truncated = False
    for output in call.space.follow(command.id):
        truncated |= output.truncated
        if output.stdout:
            yield _data(out, output.stdout)
        if output.stderr:
            yield _data(err, output.stderr)
        if output.exit:
            if truncated:
                yield _data(err, _TRUNCATED)
            yield {"event": {"end": _ending(output.exit)}}
        elif not (output.stdout or output.stderr):
            yield {"event": {"keepalive": {}}}  # Also how a caller that has left is noticed.


def _data(stream: str, data: bytes) -> Message:
    return {"event": {"data": {stream: base64.b64encode(data).decode()}}}


def _ending(exit: Exit) -> Message:
    if exit.timed_out:
        raise DeadlineExceeded("the command was killed at its timeout")
    status = f"exit status {exit.code}"
    return {"exitCode": exit.code, "exited": True, "status": status} | ({"error": status} if exit.code else {})


def _find(call: Call, selector: Message, running: bool = True) -> Command:
    name, value = next(iter(selector.items()))
    for command in reversed(call.space.commands()):
        if getattr(command, name) == value and not (running and command.exit):
            return command
    raise NotFound(f"the sandbox has no {'running ' * running}command with the {name} {value}")


def list_running(call: Call, _: Message) -> Message:
    return {"processes": [_show(command) for command in call.space.commands() if not command.exit]}


def _show(command: Command) -> Message:
    config = {"cmd": "".join(command.argv[:1]), "args": command.argv[1:], "cwd": command.cwd}
    return {"pid": command.pid, "config": config} | ({"tag": command.tag} if command.tag else {})


def update(call: Call, message: Message) -> Message:
    size = message["pty"]["size"]
    call.space.resize(_find(call, message["process"]).id, size["cols"], size["rows"])
    return {}


def _bytes(given: Message) -> bytes:
    try:
        return base64.b64decode("".join(given.values()), validate=True)
    except ValueError:
        raise Invalid("the input is not base64", field="input") from None


def send_input(call: Call, message: Message) -> Message:
    call.space.write_stdin(_find(call, message["process"]).id, _bytes(message["input"]))
    return {}


def stream_input(call: Call, messages: Iterator[Message]) -> Message:
    command = None
    for message in messages:
        call.space.recheck()
        if "start" in message:
            command = _find(call, message["start"]["process"])
        elif command is None:
            raise Invalid("a stream of input begins by naming its command")
        elif "data" in message:
            call.space.write_stdin(command.id, _bytes(message["data"]["input"]))
    return {}


def close_stdin(call: Call, message: Message) -> Message:
    call.space.write_stdin(_find(call, message["process"]).id, b"", close=True)
    return {}


def send_signal(call: Call, message: Message) -> Message:
    call.space.signal(_find(call, message["process"]).id, _SIGNALS[message["signal"]])
    return {}


_STREAMED_INPUT = record({"start": _selecting(), "data": record({"input": INPUT}, ["input"]), "keepalive": record({})})

urlpatterns = [
    path("Start", rpc.server_stream(START, start)),
    path("Connect", rpc.server_stream(_selecting(), connect)),
    path("List", rpc.unary(record({}), list_running)),
    path("Update", rpc.unary(_selecting(pty=PTY), update)),
    path("SendInput", rpc.unary(_selecting(input=INPUT), send_input)),
    path("StreamInput", rpc.client_stream(_STREAMED_INPUT, stream_input)),
    path("CloseStdin", rpc.unary(_selecting(), close_stdin)),
    path("SendSignal", rpc.unary(_selecting(signal={"enum": list(_SIGNALS)}), send_signal)),
]
