"""Runs a server program on loopback for the length of a test."""

import contextlib
import socket
import subprocess
import tempfile
import time
from pathlib import Path


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Program(contextlib.ExitStack):
    """Has a `folder` for its files. `start` returns once the program listens on `port`."""

    def __init__(self):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="fumehood-server-")))

    def write(self, name, content):
        (path := self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def start(self, command, port):
        with open(self.folder / "log", "wb") as log:
            process = self.process = subprocess.Popen(
                command, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self.callback(process.wait)
        self.callback(process.kill)
        deadline = time.monotonic() + 180
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                return
            time.sleep(0.05)
        said = self.log
        self.close()
        raise AssertionError(f"{command[0]} did not start:\n{said}")
