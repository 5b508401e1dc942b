"""`fumehood token` manages API tokens."""

import re
from typing import Annotated, Any

import typer

from appliance.cli.printing import moment, print_table
from appliance.cli.remote import connect, segment
from appliance.errors import Invalid

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}

token = typer.Typer(no_args_is_help=True, help="Create, list and revoke API tokens.")


@token.command()
def create(
    account: Annotated[str, typer.Argument(help="An agent or a user.")],
    label: Annotated[str, typer.Option(help="What it is for.")] = "",
    expires: Annotated[str | None, typer.Option(help="How long it lasts, such as 12h or 90d. Else for ever.")] = None,
) -> None:
    """Print a new token, and nothing else. It cannot be shown again."""
    body = {"account": account, "label": label, "expires_in": None if expires is None else _seconds(expires)}
    print(connect().post("tokens/", body)["token"])


@token.command("list")
def list_tokens(account: Annotated[str | None, typer.Argument(help="Only this agent's or user's.")] = None) -> None:
    """List tokens, with their last use. One is `refused` while its user is deactivated or its agent suspended."""
    found = sorted(connect().pages("tokens/", account=account), key=lambda t: (t["account"], t["created_at"]))
    times = ("created_at", "expires_at", "last_used_at")
    rows = [(t["id"], t["account"], _state(t), *(moment(t[name]) for name in times), t["label"]) for t in found]
    print_table(("ID", "ACCOUNT", "STATE", "CREATED", "EXPIRES", "LAST USED", "LABEL"), rows)


@token.command()
def revoke(id: Annotated[str, typer.Argument(help="The token's id, or the token itself.")]) -> None:
    """Revoke a token, and end its open streams."""
    # A token starts with its id, and the rest of it must stay out of URLs.
    revoked = connect().post(f"tokens/{segment(re.sub('^(fh|e2b)_', '', id.strip())[:12])}/revoke/")
    print(f'token {revoked["id"]} of "{revoked["account"]}" is revoked')


def _state(token: dict[str, Any]) -> str:
    return "refused" if token.get("refused") else token["state"]


def _seconds(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,9}) ?([smhdw])", text.strip().lower())
    if not match:
        raise Invalid(f"--expires must be a number and a unit (s, m, h, d or w), such as 90d, not {text!r}")
    return int(match[1]) * _UNITS[match[2]]


def register(app: typer.Typer) -> None:
    app.add_typer(token, name="token")
