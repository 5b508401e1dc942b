"""Serves the tools on stdio, and destroys the sandbox however the server ends."""

import asyncio
import functools
import inspect
import itertools
import os
import signal
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import anyio.to_thread
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

from appliance import __version__
from appliance.cli.client import Client
from appliance.cli.mcp.lease import Lease
from appliance.cli.mcp.tools import Tools
from appliance.errors import Problem

PROGRESS_SECONDS = 2
INSTRUCTIONS = (
    "These tools work in one sandbox: a Linux VM that is destroyed when this connection ends. "
    "Its network is limited by a policy that cannot be changed from inside; network_access says what is allowed."
)


def serve(client: Client, request: Mapping[str, Any]) -> None:
    client.get("me/")  # A wrong address or token should stop the start, not puzzle the model later.
    lease = Lease(client, request)
    tools = Tools(client, lease)
    server = MCPServer("fumehood", instructions=INSTRUCTIONS, version=__version__, log_level="WARNING")
    reading = (tools.read_file, tools.network_access)
    for tool in (tools.run_command, tools.run_code, tools.write_file, *reading):
        server.add_tool(
            _as_text(tool, lease),
            description=inspect.getdoc(tool),
            annotations=ToolAnnotations(read_only_hint=tool in reading),
            structured_output=False,
        )

    def stop(*_: object) -> None:
        try:
            lease.end()
        finally:
            os._exit(0)  # The threads that read stdin and wait for commands cannot be interrupted.

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, stop)
    try:
        server.run()
    finally:
        lease.end()


def _as_text(tool: Callable[..., Any], lease: Lease) -> Callable[..., Awaitable[list[Any]]]:
    """The tool as the server calls it: with progress while it works, and its paragraphs as one text."""

    @functools.wraps(tool)
    async def run(context: Context, **arguments: Any) -> list[Any]:
        call = functools.partial(tool, **arguments)
        progress = asyncio.create_task(_report_progress(context))
        try:
            paragraphs = await (call() if inspect.iscoroutinefunction(tool) else anyio.to_thread.run_sync(call))
        except Problem as problem:
            raise ToolError("\n\n".join([str(problem), *lease.news()])) from None
        finally:
            progress.cancel()
        text = "\n\n".join([*lease.news(), *(one for one in paragraphs if isinstance(one, str))])
        return [text, *(one for one in paragraphs if not isinstance(one, str))]

    # The server passes the context to a function whose annotations ask for it.
    run.__annotations__ = {**tool.__annotations__, "context": Context}
    return run


async def _report_progress(context: Context) -> None:
    """Many clients give up on a call after a minute of silence, and even a sandbox's start can take longer."""
    for seconds in itertools.count(PROGRESS_SECONDS, PROGRESS_SECONDS):
        await asyncio.sleep(PROGRESS_SECONDS)
        await context.report_progress(seconds, message=f"Still working after {seconds} s")
