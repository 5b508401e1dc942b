"""Passes a remote command's output on to this process's own, across broken connections."""

import base64
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

from appliance.cli.client import Client
from appliance.errors import Problem, TooMany, Unavailable

RECONNECT_SECONDS = 120


def relay(client: Client, route: str) -> Any:
    """Copy the stream at `route` to stdout and stderr, and return the data of its `end`."""
    position, give_up = "0:0", time.monotonic() + RECONNECT_SECONDS
    while True:
        try:
            with client.stream("GET", route, headers={"Last-Event-ID": position}) as response:
                for event in _events(response.iter_lines()):
                    give_up = time.monotonic() + RECONNECT_SECONDS
                    if "event" not in event:
                        continue
                    position, name, data = event["id"], event["event"], json.loads(event["data"])
                    if name == "end":
                        return data
                    if name == "error":
                        raise Problem(data["detail"])
                    if name in ("stdout", "stderr"):
                        out = getattr(sys, name).buffer
                        out.write(base64.b64decode(data["base64"]))
                        out.flush()
        except (Unavailable, TooMany):
            if time.monotonic() > give_up:
                raise
        time.sleep(0.5)


def _events(lines: Iterator[str]) -> Iterator[dict[str, str]]:
    fields: dict[str, str] = {}
    for line in lines:
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        else:
            yield fields
            fields = {}
