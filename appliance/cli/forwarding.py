"""Serves a guest's port on this machine's loopback, with one tunnel through the ingress for each connection."""

import asyncio
import re
import socket
import time
from contextlib import suppress
from typing import Any

import anyio
import httpx

from appliance.cli.client import THIS_HOST, trust
from appliance.cli.printing import complain
from appliance.errors import Conflict, Problem
from appliance.ports import names

BUFFER = 1 << 16
GRACE_SECONDS = 5  # A client that has stopped sending gets its reply, until that is silent for so long.
_BROKEN = (OSError, httpx.TransportError, anyio.ClosedResourceError)
_COOKIES = re.compile(rb"([ -]fumehood_(?:session|csrf)=)([A-Za-z0-9]{1,64})")


class CookieMask:
    """Overwrites the console's cookies in what is sent to a guest.

    Cookies ignore ports, so a browser sends those of a console on 127.0.0.1 to a forwarded port too.
    """

    def __init__(self) -> None:
        self._tail = b""

    def apply(self, data: bytes) -> bytes:
        masked = _COOKIES.sub(lambda found: found[1] + b"x" * len(found[2]), self._tail + data)
        self._tail = masked[-96:]
        return masked[len(masked) - len(data) :]


def listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        why = (error.strerror or "").partition(" (")[0]
        raise Conflict(f"local port {port} cannot be used: {why}; choose another with --local-port") from None


class Forwarder:
    def __init__(self, tunnel_url: str, traffic_token: str) -> None:
        self._url = httpx.URL(tunnel_url)
        self._http = httpx.AsyncClient(
            headers={names.TOKEN_HEADER: traffic_token, "Connection": "Upgrade", "Upgrade": names.TUNNEL_PROTOCOL},
            timeout=httpx.Timeout(90, connect=10),
            limits=httpx.Limits(max_connections=None),
            verify=trust() if self._url.scheme == "https" else False,
            trust_env=self._url.host not in THIS_HOST,
        )

    async def serve(self, listener: socket.socket) -> None:
        await (await asyncio.start_server(self._carry, sock=listener)).serve_forever()

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            async with self._http.stream("GET", self._url) as reply:
                if reply.status_code == 101:
                    await _pipe(reader, writer, reply.extensions["network_stream"])
                elif "X-Fumehood-Reason" in reply.headers:
                    complain(Problem((await reply.aread()).decode().strip().removeprefix("Fumehood: ")))
                else:
                    complain(Problem(f"the ingress at {self._url.host} answered {reply.status_code}"))
        except httpx.RequestError as error:
            complain(Problem(f"cannot reach the ingress at {self._url.netloc.decode()}: {error or 'timed out'}"))
        except asyncio.CancelledError:
            pass  # At Ctrl-C. Python 3.11 prints a traceback for a handler that ends as cancelled.
        finally:
            writer.close()


async def _pipe(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, tunnel: Any) -> None:
    silent_since: float | None = None  # Set only while a reply is being waited for.

    async def inward() -> None:
        mask = CookieMask()
        with suppress(*_BROKEN):
            while data := await reader.read(BUFFER):
                await tunnel.write(mask.apply(data))
        await asyncio.sleep(GRACE_SECONDS)
        while silent_since is None or time.monotonic() - silent_since < GRACE_SECONDS:
            await asyncio.sleep(0.5)

    async def outward() -> None:
        nonlocal silent_since
        with suppress(*_BROKEN):
            while True:
                silent_since = time.monotonic()
                if not (data := await tunnel.read(BUFFER)):
                    return
                silent_since = None
                writer.write(data)
                await writer.drain()

    tasks = [asyncio.create_task(inward()), asyncio.create_task(outward())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
