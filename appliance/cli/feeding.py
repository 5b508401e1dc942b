"""Passes this process's standard input on to a remote command, at the pace at which that reads it."""

import fcntl
import os
import select
import sys
import termios
from collections.abc import Iterator

from appliance.cli.client import Client
from appliance.errors import Conflict

_PIECE = 4 << 20
_GATHER_SECONDS = 0.02
_WAIT_SECONDS = 20


def feed(client: Client, route: str, *, terminal: bool = False) -> None:
    """Send all of it to the `stdin/` route, and then end the command's input, unless that is a terminal."""
    for piece in _pieces(0 if terminal else _GATHER_SECONDS):
        while piece:
            piece = piece[_offer(client, route, piece) :]
    ending = {"close": "true", "wait": _WAIT_SECONDS}
    while not terminal and not client.call("POST", route, params=ending)["closed"]:
        pass


def _offer(client: Client, route: str, piece: bytes) -> int:
    try:
        return client.call("POST", route, content=piece, params={"wait": _WAIT_SECONDS})["taken"]
    except Conflict as error:
        if error.code != "old_guest_agent":
            raise
    client.request("POST", route, content=piece)  # It takes the piece whole, or says why it could not.
    return len(piece)


def _pieces(gather_seconds: float) -> Iterator[bytes]:
    """Gather the input into large pieces, since a request for each 64 KiB of a pipe would meet the rate limit."""
    source, piece = sys.stdin.fileno(), bytearray()
    while select.select([source], [], [])[0] and (data := os.read(source, _PIECE - len(piece))):
        piece += data
        if len(piece) == _PIECE or not select.select([source], [], [], gather_seconds)[0]:
            yield bytes(piece)
            piece.clear()
    if piece:
        yield bytes(piece)


def has_unread_input() -> bool:
    """Return whether this process's input is a pipe or a file with something in it, without reading from it."""
    try:
        return not os.isatty(0) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    except OSError:
        return False
