"""`fumehood mcp` serves sandboxes to an MCP client."""

from typing import Annotated

import typer

from appliance.cli.remote import connect


def mcp(
    profile: Annotated[str | None, typer.Option(help="The sandbox's egress profile.")] = None,
    secret: Annotated[list[str] | None, typer.Option(help="A secret for the gateway to add. Repeat for more.")] = None,
    image: Annotated[str | None, typer.Option(help="The image to run.")] = None,
    timeout: Annotated[int | None, typer.Option(min=1, help="Idle seconds after which the sandbox ends.")] = None,
) -> None:
    """Give an MCP client one sandbox to work in, over stdio. What is not given comes from the role's defaults."""
    from appliance.cli.mcp.server import serve

    asked = {"profile": profile, "secrets": secret, "image": image, "timeout": timeout}
    serve(connect(), {name: value for name, value in asked.items() if value})


def register(app: typer.Typer) -> None:
    app.command()(mcp)
