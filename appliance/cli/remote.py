"""Connects client commands to the API. It loads httpx only then, since every process imports this."""

from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from appliance.errors import Invalid, Unavailable

if TYPE_CHECKING:
    from appliance.cli.client import Client


def connect() -> "Client":
    from appliance.cli.client import Client

    return Client.configured()


def segment(name: str) -> str:
    """Escape `name` as one segment of a route, whatever it contains."""
    if name in ("", ".", ".."):
        raise Invalid(f'"{name}" is not a name')
    return quote(name, safe="", errors="replace")


def await_running(client: "Client", sandbox: dict[str, Any]) -> str:
    """Wait until a new or resumed sandbox runs, and return its id."""
    while sandbox["state"] in ("queued", "starting"):
        sandbox = client.get(f"sandboxes/{sandbox['id']}/", wait=60)
    if sandbox["state"] != "running":
        raise Unavailable(f"sandbox {sandbox['id']} is {sandbox['state']}: {sandbox['error']}")
    return sandbox["id"]
