"""Finds and runs the host's programs, with one clear line when one is missing or fails."""

import os
import shutil
import subprocess
from pathlib import Path

from appliance.errors import Unavailable


def find_program(name: str, package: str) -> str:
    # Debian leaves the sbin folders out of an ordinary user's PATH.
    found = shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
    if not found:
        raise Unavailable(f"{name} is not installed; install it with: sudo apt-get install {package}")
    return found


def run_program(*command: str | Path) -> bytes:
    """Run a program, and return what it wrote to stdout."""
    name = Path(command[0]).name
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    except OSError as error:
        raise Unavailable(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        said = " ".join((done.stderr or done.stdout).decode(errors="replace").split())[-400:]
        raise Unavailable(f"{name} failed: {said or f'exit code {done.returncode}'}")
    return done.stdout
