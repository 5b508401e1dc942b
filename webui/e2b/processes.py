"""process.Process: commands and terminals, which the SDKs name by their process id."""

import base64
import itertools
import re
import signal
from collections.abc import Iterator
from typing import Any

from django.urls import path

from appliance import schemas
from appliance.errors import Invalid, NotFound, TooLarge
from appliance.machines.guest import MAX_OUTPUT_BYTES, Command, Exit
from appliance.sandboxes import specs
from appliance.schemas import BOOLEAN, STRING, array, integer, record
from webui.api import reading
from webui.e2b import rpc
from webui.e2b.errors import DeadlineExceeded
from webui.e2b.rpc import Call, Message

_SIGNALS = {"SIGNAL_SIGTERM": signal.SIGTERM, "SIGNAL_SIGKILL": signal.SIGKILL}
_TRUNCATED = f"\nfumehood: some output was dropped; {MAX_OUTPUT_BYTES >> 20} MiB of each stream are kept\n".encode()
_INPUT_OPENS = re.compile(rb'"input"\s*:\s*\{\s*"(?:stdin|pty)"\s*:\s*"')

TAG = {"type": "string", "maxLength": 256}
SELECTOR = record({"pid": integer(1, 2**32), "tag": TAG}, minProperties=1)
PTY = record({"size": record({"cols": integer(1, 9999), "rows": integer(1, 9999)}, ["cols", "rows"])}, ["size"])
INPUT = record({"stdin": STRING, "pty": STRING})
CONFIG = record({"cmd": specs.PATH, "args": array(specs.ARGUMENT, 4095), "envs": specs.ENV, "cwd": STRING}, ["cmd"])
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
            if output.exit.code and output.exit.out_of_memory:
                yield _data(err, f"\nfumehood: {output.exit.memory_note(call.space.sandbox.memory_mib)}\n".encode())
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


def _bytes(encoded: str | bytes) -> bytes:
    try:
        return base64.b64decode(encoded, validate=True)
    except ValueError:
        raise Invalid("the input is not base64", field="input") from None


def send_input(call: Call, body: Iterator[bytes]) -> Message:
    message, encoded = _input_message(body)
    target = call.space.input_of(_find(call, message["process"]).id)
    rest = b""
    for piece in encoded:
        rest += piece
        whole = len(rest) - len(rest) % 4
        target.write(_bytes(rest[:whole]))
        rest = rest[whole:]
    target.write(_bytes(rest))
    return {}


def _input_message(body: Iterator[bytes]) -> tuple[Message, Iterator[bytes]]:
    """The message, and its base64. The SDKs send all that they are given as one message, with the input last."""
    head = b""
    for piece in body:
        if len(head := head + piece) > rpc.MOST_MESSAGE:
            if not (opening := _INPUT_OPENS.search(head, 0, 4096)):
                raise TooLarge(f"a message over {rpc.MOST_MESSAGE >> 20} MiB must have its input last")
            message = reading.parse_json(head[: opening.end()] + b'"}}')
            schemas.validate(message, _SEND_INPUT)
            return message, _up_to_quote(itertools.chain([head[opening.end() :]], body))
    message = reading.parse_json(head or b"{}")
    schemas.validate(message, _SEND_INPUT)
    return message, iter(["".join(message["input"].values()).encode()])


def _up_to_quote(pieces: Iterator[bytes]) -> Iterator[bytes]:
    for piece in pieces:
        text, quote, tail = piece.partition(b'"')
        yield text
        if quote and b"".join([tail, *itertools.islice(pieces, 2)]).translate(None, b" \t\r\n") == b"}}":
            return
        if quote:
            break
    raise Invalid("the message does not end with its input", field="input")


def stream_input(call: Call, messages: Iterator[Message]) -> Message:
    command = None
    for message in messages:
        call.space.recheck()
        if "start" in message:
            command = _find(call, message["start"]["process"])
        elif command is None:
            raise Invalid("a stream of input begins by naming its command")
        elif "data" in message:
            call.space.input_of(command.id).write(_bytes("".join(message["data"]["input"].values())))
    return {}


def close_stdin(call: Call, message: Message) -> Message:
    call.space.input_of(_find(call, message["process"]).id).close()
    return {}


def send_signal(call: Call, message: Message) -> Message:
    call.space.signal(_find(call, message["process"]).id, _SIGNALS[message["signal"]])
    return {}


_SEND_INPUT = _selecting(input=INPUT)
_STREAMED_INPUT = record({"start": _selecting(), "data": record({"input": INPUT}, ["input"]), "keepalive": record({})})

urlpatterns = [
    path("Start", rpc.server_stream(START, start)),
    path("Connect", rpc.server_stream(_selecting(), connect)),
    path("List", rpc.unary(record({}), list_running)),
    path("Update", rpc.unary(_selecting(pty=PTY), update)),
    path("SendInput", rpc.unary_in_pieces(send_input)),
    path("StreamInput", rpc.client_stream(_STREAMED_INPUT, stream_input)),
    path("CloseStdin", rpc.unary(_selecting(), close_stdin)),
    path("SendSignal", rpc.unary(_selecting(signal={"enum": list(_SIGNALS)}), send_signal)),
]
