"""Serves the tools on stdio, and destroys the sandbox however the server ends."""

import functools
import inspect
import os
import signal
from collections.abc import Callable, Mapping
from typing import Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

from appliance import __version__
from appliance.cli.client import Client
from appliance.cli.mcp.lease import Lease
from appliance.cli.mcp.tools import Tools
from appliance.errors import Problem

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
    for tool in (tools.run_command, tools.write_file, *reading):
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


def _as_text(tool: Callable[..., list[str]], lease: Lease) -> Callable[..., str]:
    @functools.wraps(tool)
    def run(**arguments: Any) -> str:
        try:
            paragraphs = tool(**arguments)
        except Problem as problem:
            raise ToolError("\n\n".join([str(problem), *lease.news()])) from None
        return "\n\n".join([*lease.news(), *paragraphs])

    return run
