"""`fumehood secret`"""

import codecs
import getpass
import re
import sys
from typing import Annotated

import typer

from appliance.cli.printing import moment, print_table
from appliance.cli.remote import connect, segment
from appliance.errors import Invalid
from appliance.logs import printable

_MOST_READ = 2**17  # Well over the longest value, so that the appliance is the one to name the limit.

secret = typer.Typer(no_args_is_help=True, help="Set, test and list the secrets that the gateway adds to requests.")


def decode(data: bytes) -> str:
    """A piped value, without a byte-order mark and without one line break at its end."""
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        raise Invalid("the value is not UTF-8 text, so it cannot be a header value") from None
    return re.sub(r"(\r\n|\n|\r)\Z", "", text, count=1)


@secret.command("set")
def set_value(name: str) -> None:
    """Set or rotate a secret's value, from standard input. Declare the secret in site.yaml first."""
    client = connect()
    typed = sys.stdin.isatty()
    value = getpass.getpass(f"Value of {name}: ") if typed else decode(sys.stdin.buffer.read(_MOST_READ))
    reply = client.put(f"secrets/{segment(name)}/value/", {"value": value})
    print(f'secret "{name}" is set; it goes only to {", ".join(reply["send_to"])}')
    for warning in reply.get("warnings", ()):
        print(f"fumehood: warning: {warning}", file=sys.stderr)


@secret.command("test")
def test(
    name: str, url: Annotated[str, typer.Argument(help="By default, the first place in its send_to.")] = ""
) -> None:
    """Have the gateway make one real, recorded GET with a secret. It exits with 1 if that fails."""
    outcome = connect().post(f"secrets/{segment(name)}/test/", {"url": url}, timeout=None)
    event = f" (event {outcome['event']})" if outcome["event"] else ""
    print(printable(f"{'ok' if outcome['ok'] else 'FAILED'}: {outcome['url']}: {outcome['summary']}{event}"))
    raise typer.Exit(0 if outcome["ok"] else 1)


@secret.command("list")
def list_secrets() -> None:
    """List the secrets, without their values."""
    rows = [
        (
            item["name"],
            moment(item["value_set_at"]) or "no value",
            item["auth"],
            item["env"],
            "; ".join(item["send_to"]),
        )
        for item in connect().pages("secrets/")
    ]
    print_table(("NAME", "SET", "AUTH", "ENV", "SEND TO"), rows)


def register(app: typer.Typer) -> None:
    app.add_typer(secret, name="secret")
