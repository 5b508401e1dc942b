"""`fumehood sandbox forward`, `link`, `links` and `unlink`: a sandbox's ports."""

from typing import Annotated

import typer

from appliance.cli import options
from appliance.cli.commands.sandbox import Id, sandbox
from appliance.cli.printing import print_table, say, say_json, when
from appliance.cli.remote import connect, segment

Port = Annotated[int, typer.Argument(min=1, max=65535, help="A TCP port in the sandbox.")]


def forward(
    id: Id,
    port: Port,
    local_port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help="On 127.0.0.1. Else the same number; 0 is any.")
    ] = None,
) -> None:
    """Serve a port of a sandbox on this machine's loopback, until Ctrl-C. It carries any TCP protocol."""
    import asyncio

    from appliance.cli import forwarding

    access = connect().post(f"sandboxes/{segment(id)}/ports/{port}/access/")
    forwarder = forwarding.Forwarder(access["tunnel_url"], access["traffic_token"])
    with forwarding.listen(port if local_port is None else local_port) as listener:
        print(f"Forwarding 127.0.0.1:{listener.getsockname()[1]} to port {port} of sandbox {id}", flush=True)
        asyncio.run(forwarder.serve(listener))


def link(
    id: Id,
    port: Port,
    expires_in: Annotated[int | None, typer.Option(metavar="S", help="Seconds that it works for. Else 3600.")] = None,
    signed_in: Annotated[bool, typer.Option("--signed-in", help="Only for people signed in to the console.")] = False,
    as_json: options.Json = False,
) -> None:
    """Make a link that opens a port of a sandbox in a browser, and print it."""
    request = options.given(expires_in=expires_in, signed_in=signed_in)
    made = connect().post(f"sandboxes/{segment(id)}/ports/{port}/links/", request)
    if as_json:
        say_json(made)
    else:
        say(made["url"])


def links(id: Id, as_json: options.Json = False) -> None:
    """List a sandbox's links that have not expired."""
    found = list(connect().pages(f"sandboxes/{segment(id)}/links/"))
    if as_json:
        for one in found:
            say_json(one)
        return
    rows = [
        [one["id"], one["port"], "signed in" if one["signed_in"] else "anybody", when(one["expires_at"])]
        for one in found
    ]
    print_table(["ID", "PORT", "VISITORS", "EXPIRES"], rows)


def unlink(id: Id, link: Annotated[str, typer.Argument(help="The link's id, from `links`.")]) -> None:
    """Revoke a link, and end the visits that came by it."""
    connect().delete(f"sandboxes/{segment(id)}/links/{segment(link)}/")


def register(app: typer.Typer) -> None:
    for command in (forward, link, links, unlink):
        sandbox.command()(command)
