"""Joins this process's standard input, or its terminal, to a command in a sandbox."""

import os
import signal
import sys
import termios
import threading
import tty
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from appliance.cli.client import Client
from appliance.cli.feeding import feed
from appliance.cli.following import relay
from appliance.cli.printing import complain
from appliance.errors import Problem

TIMED_OUT = 124


def attach(client: Client, sandbox_route: str, request: dict[str, Any], *, interactive: bool) -> int:
    """Run a command to its end, and return its exit code. An interactive one gets a terminal if this has one."""
    terminal = interactive and sys.stdin.isatty()
    request = {**request, "background": True, "stdin": interactive}
    if terminal:
        request |= {"terminal": _size(), "env": {"TERM": os.environ.get("TERM", "xterm"), **request.get("env", {})}}
    route = f"{sandbox_route}commands/{client.post(f'{sandbox_route}commands/', request)['id']}/"
    try:
        with _raw(client, route) if terminal else nullcontext():
            if interactive:
                threading.Thread(target=_send_input, args=(client, route, terminal), daemon=True).start()
            end = relay(client, f"{route}stream/")
    except KeyboardInterrupt:
        client.post(f"{route}signal/", {"signal": "SIGKILL"})
        return 128 + signal.SIGINT
    return exit_code(end)


def exit_code(end: dict[str, Any]) -> int:
    """Return the exit code that this process should have, given the `end` of a command's stream."""
    if end["truncated"]:
        complain(Problem("the output was cut short: 64 MiB of each stream is kept"))
    if end.get("note"):
        complain(Problem(end["note"]))
    return TIMED_OUT if end["timed_out"] else end["exit_code"]


def _send_input(client: Client, route: str, terminal: bool) -> None:
    try:
        feed(client, f"{route}stdin/", terminal=terminal)
    except (Problem, OSError) as error:
        # Nobody knows how much arrived, so a command that still runs must not go on as if it had all of it.
        with suppress(Problem):
            if "closed" not in str(error) and client.post(f"{route}signal/", {"signal": "SIGKILL"})["running"]:
                complain(Problem(f"the command was killed, because its input could not be passed on: {error}"))


def _size() -> dict[str, int]:
    size = os.get_terminal_size(sys.stdin.fileno())
    return {"columns": size.columns or 80, "rows": size.lines or 24}


@contextmanager
def _raw(client: Client, route: str) -> Iterator[None]:
    def resize() -> None:
        with suppress(Problem):
            client.post(f"{route}resize/", _size())

    before = termios.tcgetattr(sys.stdin)
    signal.signal(signal.SIGWINCH, lambda *_: threading.Thread(target=resize, daemon=True).start())
    tty.setraw(sys.stdin, termios.TCSANOW)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)
