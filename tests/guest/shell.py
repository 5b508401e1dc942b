"""Short ways to run a command in a guest."""

import os
import time

from appliance.machines.guest import Output


def start(guest, script, **options):
    argv = ["sh", "-c", script] if isinstance(script, str) else script
    return guest.start(os.urandom(8).hex(), argv, **options).id


def finish(guest, command_id, patience=120):
    """All of a command's output, and its exit."""
    stdout, stderr, offsets, truncated = bytearray(), bytearray(), (0, 0), False
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        part = guest.read(command_id, *offsets, wait=5, until_exit=True)
        stdout += part.stdout
        stderr += part.stderr
        offsets, truncated = (part.stdout_offset, part.stderr_offset), truncated or part.truncated
        if part.exit:
            return Output(bytes(stdout), bytes(stderr), *offsets, truncated, part.exit)
    raise AssertionError(f"the command did not end; it wrote {stdout[-200:]} and {stderr[-200:]}")


def run(guest, script, **options):
    return finish(guest, start(guest, script, **options))


def sh(guest, script, **options):
    """What a script that must succeed printed."""
    output = run(guest, script, **options)
    assert output.exit.code == 0, output
    return output.stdout.decode().strip()


def await_output(guest, command_id, wanted):
    seen, deadline = b"", time.monotonic() + 60
    while wanted not in seen:
        part = guest.read(command_id, len(seen), wait=5)
        seen += part.stdout
        assert wanted in seen or (not part.exit and time.monotonic() < deadline), seen
    return seen
