"""Server-sent events of a command's output. An event's id is the pair of offsets at which to resume."""

import base64
import json
import re
from typing import Any

from django.http import HttpRequest
from rest_framework.utils.encoders import JSONEncoder

from appliance.errors import Invalid
from appliance.machines.guest import MAX_OUTPUT_BYTES
from appliance.schemas import STRING

TYPE = "text/event-stream"
HEADERS = {"Last-Event-ID": STRING}
KEEPALIVE = ":\n\n"  # Only a write shows that the client has gone.


def position(request: HttpRequest) -> list[int]:
    given = re.fullmatch(r"([0-9]{1,10}):([0-9]{1,10})", request.headers.get("Last-Event-ID") or "0:0")
    if not given or max(map(int, given.groups())) > MAX_OUTPUT_BYTES:
        raise Invalid("Last-Event-ID must be the id of an event of this stream", field="Last-Event-ID")
    return [int(offset) for offset in given.groups()]


def event(name: str, data: Any, offsets: list[int]) -> str:
    return f"id: {offsets[0]}:{offsets[1]}\nevent: {name}\ndata: {json.dumps(data, cls=JSONEncoder)}\n\n"


def output(stream: str, data: bytes, offsets: list[int]) -> str:
    return event(stream, {"base64": base64.b64encode(data).decode()}, offsets)
