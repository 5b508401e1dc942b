"""The one sandbox of an MCP server: made when first needed, kept while in use, destroyed at the end."""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from appliance.cli.client import Client
from appliance.errors import Forbidden, Problem, Unavailable

_START_SECONDS = 300
_ON_ITS_WAY = ("queued", "starting", "pausing")


class Lease:
    def __init__(self, client: Client, request: Mapping[str, Any]) -> None:
        self._client = client
        self._request = {**request, "labels": {"created-by": "mcp"}}
        self._lock = threading.Lock()
        self._id = ""
        self._idle_seconds = 0
        self._seen_event = 0
        self._news: list[str] = []

    def sandbox(self, busy_seconds: int = 0) -> dict[str, Any]:
        """The running sandbox, with its deadline moved on as far as the role allows."""
        with self._lock:
            sandbox = self._settled() if self._id else None
            if sandbox and sandbox["state"] == "paused":
                self._client.post(f"sandboxes/{self._id}/resume/", {})
                sandbox = self._settled()
            if sandbox and sandbox["state"] == "stopped":
                # A new sandbox would undo the tripwire, or whatever else stopped this one.
                raise Forbidden(f"the sandbox was stopped by policy ({sandbox['error']}); tell the user")
            if sandbox and sandbox["state"] != "running":
                self._news.append(
                    f"The earlier sandbox ended ({sandbox['error'] or sandbox['state']}). "
                    "This is a new one: earlier files and processes are gone."
                )
            if not sandbox or sandbox["state"] != "running":
                sandbox = self._create()
            with suppress(Forbidden):
                return self._client.post(
                    f"sandboxes/{self._id}/extend/", {"timeout": self._idle_seconds + busy_seconds}
                )
            return sandbox

    def _create(self) -> dict[str, Any]:
        # Without waiting, so that the id is known if the server is told to stop meanwhile.
        made = self._client.post("sandboxes/", self._request, params={"wait": 0})
        self._id, self._idle_seconds = made["id"], made["timeout"]
        if (sandbox := self._settled())["state"] != "running":
            self._id = ""
            raise Unavailable(f"the sandbox did not start: {sandbox['error'] or sandbox['state']}")
        return sandbox

    def _settled(self) -> dict[str, Any]:
        give_up = time.monotonic() + _START_SECONDS
        while (sandbox := self._client.get(f"sandboxes/{self._id}/", wait=30))["state"] in _ON_ITS_WAY:
            if time.monotonic() > give_up:
                raise Unavailable(f"the sandbox is still {sandbox['state']}, because the host is busy; try again")
        return sandbox

    def news(self) -> list[str]:
        """What the model has yet to be told about the sandbox itself."""
        news, self._news = self._news, []
        return news

    def denials(self) -> list[dict[str, Any]]:
        """The latest of the requests that the gateway has denied since the last call, oldest first."""
        with self._lock:
            latest = self._client.get("events/", sandbox=self._id, verdict="denied", limit=100)["results"]
            fresh = [event for event in reversed(latest) if event["id"] > self._seen_event]
            self._seen_event = fresh[-1]["id"] if fresh else self._seen_event
        return [event for event in fresh if not event["muted"]]

    def end(self) -> None:
        """If this fails, the sandbox still ends at its deadline."""
        if self._id:
            with suppress(Problem):
                self._client.delete(f"sandboxes/{self._id}/", why="its MCP server ended")
