"""The Connect protocol, as far as the SDKs use it: uncompressed JSON, streamed in at most one direction."""

import json
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse

from appliance import schemas
from appliance.errors import Invalid, TooLarge
from appliance.sandboxes.workspace import Workspace
from webui import streams
from webui.api import reading
from webui.api.problems import as_problem
from webui.e2b import access, errors, views
from webui.e2b.errors import Unsupported

Message = dict[str, Any]

STREAM_TYPE = "application/connect+json"
MOST_MESSAGE = 8 << 20
_MOST_STREAMED = 64 << 30
_ENVELOPE = struct.Struct("!BI")
_LAST = 2


@dataclass(frozen=True)
class Call:
    space: Workspace
    user: str | None
    timeout: float | None


def unary(schema: schemas.Schema, handler: Callable[[Call, Message], Message]) -> views.View:
    def view(request: HttpRequest) -> HttpResponseBase:
        try:
            call = _begin(request, "application/json")
            message = reading.json_body(request, MOST_MESSAGE)
            schemas.validate(message, schema)
            # Even a short call takes a place: a frozen guest would otherwise take every thread.
            with streams.slot(call.space.caller), views.working(call.space):
                return JsonResponse(handler(call, message))
        except Exception as error:
            return errors.respond(error, rpc=True)

    return view


def unary_in_pieces(handler: Callable[[Call, Iterator[bytes]], Message]) -> views.View:
    """For a message that may be too large to hold. The handler gets its JSON as it arrives."""

    def view(request: HttpRequest) -> HttpResponseBase:
        try:
            call = _begin(request, "application/json")
            with streams.slot(call.space.caller), views.working(call.space):
                return JsonResponse(handler(call, reading.chunks(request, _MOST_STREAMED)))
        except Exception as error:
            return errors.respond(error, rpc=True)

    return view


def server_stream(schema: schemas.Schema, handler: Callable[[Call, Message], Iterator[Message]]) -> views.View:
    """The handler is a generator, so it does nothing unless the stream has been given a place."""

    def frames(call: Call, message: Message) -> Iterator[bytes]:
        try:
            with views.working(call.space), closing(handler(call, message)) as replies:  # type: ignore[type-var]
                for reply in replies:
                    yield _frame(reply)
        except Exception as error:
            yield _failure(error)
        else:
            yield _frame({}, _LAST)

    def view(request: HttpRequest) -> HttpResponseBase:
        try:
            call = _begin(request, STREAM_TYPE)
            messages = list(_messages(reading.chunks(request, MOST_MESSAGE), schema))
            if len(messages) != 1:
                raise Invalid("this call takes exactly one message")
            return streams.stream(call.space.caller, frames(call, messages[0]), STREAM_TYPE)
        except Exception as error:
            return HttpResponse(_failure(error), content_type=STREAM_TYPE)

    return view


def client_stream(schema: schemas.Schema, handler: Callable[[Call, Iterator[Message]], Message]) -> views.View:
    def view(request: HttpRequest) -> HttpResponseBase:
        try:
            call = _begin(request, STREAM_TYPE)
            with streams.slot(call.space.caller), views.working(call.space):
                reply = handler(call, _messages(_as_it_comes(request), schema))
            return HttpResponse(_frame(reply) + _frame({}, _LAST), content_type=STREAM_TYPE)
        except Exception as error:
            return HttpResponse(_failure(error), content_type=STREAM_TYPE)

    return view


def _begin(request: HttpRequest, content_type: str) -> Call:
    space = views.enter(request)
    if request.method != "POST" or request.content_type != content_type:
        raise Unsupported("this form of the call", f"it takes a POST of {content_type}")
    timeout = request.headers.get("Connect-Timeout-Ms", "0")
    if not re.fullmatch(r"[0-9]{1,10}(\.[0-9]{1,20})?", timeout):
        raise Invalid("Connect-Timeout-Ms must be a number below 10,000,000,000")
    return Call(space, access.guest_user(request), float(timeout) / 1000 or None)


def _as_it_comes(request: HttpRequest) -> Iterator[bytes]:
    """The body without delay: a read of a fixed size would hold a keystroke back until more had been typed."""
    reader = getattr(request.META["wsgi.input"], "reader", None)
    if "chunked" not in request.headers.get("Transfer-Encoding", "").lower() or not hasattr(reader, "parser"):
        yield from reading.chunks(request, _MOST_STREAMED)
        return
    try:
        yield from reader.parser  # type: ignore[union-attr]  # gunicorn's decoder of chunks.
    except Exception as error:
        raise Invalid("the request's body broke off") from error


def _messages(pieces: Iterable[bytes], schema: schemas.Schema) -> Iterator[Message]:
    pending = bytearray()
    for piece in pieces:
        pending += piece
        while len(pending) >= _ENVELOPE.size:
            flags, size = _ENVELOPE.unpack_from(pending)
            if flags:
                raise Unsupported("compressed messages")
            if size > MOST_MESSAGE:
                raise TooLarge(f"one message is limited to {MOST_MESSAGE >> 20} MiB")
            if len(pending) < (end := _ENVELOPE.size + size):
                break
            message = reading.parse_json(bytes(pending[_ENVELOPE.size : end]))
            del pending[:end]
            schemas.validate(message, schema)
            yield message
    if pending:
        raise Invalid("the request's body ends in the middle of a message")


def _frame(message: Message, flags: int = 0) -> bytes:
    encoded = json.dumps(message).encode()
    return _ENVELOPE.pack(flags, len(encoded)) + encoded


def _failure(error: Exception) -> bytes:
    return _frame({"error": errors.rpc_error(as_problem(error))}, _LAST)
