"""Runs IPython's kernel in the image's Python, with the agent's channel in place of ZeroMQ.

agent/interpreter/kernel.py describes the channel. Standard output and error are plain pipes to the agent, so what
subprocesses and C libraries write is kept too, and code that prints faster than its caller reads has to wait.
"""

import os
import sys

del sys.path[0]  # A csv.py in the working directory must not keep the kernel from starting.
sys.modules["debugpy"] = None  # type: ignore[assignment]  # It is slow to import, and no debugger can attach.

import asyncio
import base64
import contextlib
import gc
import importlib
import json
import logging
import random
import signal
import socket
import ssl
import threading
import time
from typing import Any

from ipykernel.ipkernel import IPythonKernel
from IPython.core.formatters import BaseFormatter
from jupyter_client.session import Session
from tornado.ioloop import IOLoop
from traitlets.config import Config

LARGEST_MESSAGE = 8 << 20
LARGEST_JSON = 1 << 20
MOST_CELLS = 100_000


def plain(value: Any) -> Any:
    """Turn a value that JSON has no form for into one that it has."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def as_json(value: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        if len(value) < LARGEST_JSON and len(json.dumps(value)) <= LARGEST_JSON:
            return value
    return None


class TableFormatter(BaseFormatter):
    """Gives a pandas frame as a list of values for each column."""

    format_type = "e2b/data"

    def __call__(self, value: Any) -> Any:
        frame: Any = getattr(sys.modules.get("pandas"), "DataFrame", ())
        if isinstance(value, frame) and value.size <= MOST_CELLS:
            return {str(name): column.tolist() for name, column in value.items()}
        return None


class Channel:
    def __init__(self) -> None:
        self.socket = socket.socket(fileno=os.dup(0))
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        self.running = False
        self.error: dict[str, Any] | None = None
        self._requests = self.socket.makefile("rb")
        self._lock = threading.Lock()
        self._interrupted = False
        self._pid = os.getpid()
        signal.signal(signal.SIGINT, self._interrupt)

    def _interrupt(self, *_: object) -> None:
        """Raise in the code that is running, but not in the middle of a message."""
        if self.running and self._lock.locked():
            self._interrupted = True
        elif self.running:
            raise KeyboardInterrupt

    async def request(self) -> dict[str, Any]:
        """Wait for the next request. Tasks that earlier code has started run meanwhile."""
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self.socket, readable.set)
        await readable.wait()
        loop.remove_reader(self.socket)
        self.error, self._interrupted = None, False
        return json.loads(self._requests.readline())

    def write(self, data: bytes) -> None:
        if os.getpid() == self._pid:  # A forked child has the socket too.
            with self._lock:
                self.socket.sendall(data)
        if self._interrupted and self.running:
            self._interrupted = False
            os.kill(self._pid, signal.SIGINT)

    def send(self, message: dict[str, Any]) -> None:
        line = json.dumps(message, default=plain, skipkeys=True, ensure_ascii=False).encode(errors="replace")
        if len(line) > LARGEST_MESSAGE:
            line = json.dumps({"type": "too_large", "size": len(line)}).encode()
        self.write(line + b"\n")

    def finish(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):  # The code may have closed or replaced it.
                stream.flush()
        if os.getpid() != self._pid:
            os._exit(0)
        if error := self.error:
            traceback = "\n".join(error["traceback"])
            self.send({"type": "error", "name": error["ename"], "value": error["evalue"], "traceback": traceback})
        self.write(b"\0")


channel = Channel()


class ChannelSession(Session):
    """Passes on what the kernel would publish to a notebook."""

    def send(self, stream: Any, message: Any, content: Any = None, *_: Any, **__: Any) -> None:
        kind, content = (message, content) if isinstance(message, str) else (message["msg_type"], message["content"])
        if kind == "error":
            channel.error = content
        elif channel.running and kind in ("execute_result", "display_data", "update_display_data"):
            channel.send({"type": "result", "main": kind == "execute_result", "formats": content["data"]})


def start_kernel() -> Any:
    environment = {"TERM": "dumb", "PAGER": "cat", "MPLBACKEND": "module://matplotlib_inline.backend_inline"}
    environment |= os.environ
    config = Config(HistoryManager={"enabled": False}, InteractiveShell={"colors": "NoColor", "display_page": True})
    kernel = IPythonKernel.instance(
        config=config, session=ChannelSession(key=b""), log=logging.Logger("kernel", logging.WARNING)
    )
    kernel.io_loop = IOLoop.current()
    os.environ.clear()  # The kernel has asked programs for colours, which only a notebook shows.
    os.environ.update(environment)
    formatter = kernel.shell.display_formatter
    formatter.formatters[TableFormatter.format_type] = TableFormatter(parent=formatter)
    for kind in (list, dict):
        formatter.formatters["application/json"].for_type(kind, as_json)
    del sys.modules["debugpy"]
    # As in a notebook, the working directory comes after the standard library and before installed packages.
    sys.path.insert(next(at for at, folder in enumerate(sys.path) if folder.endswith("-packages")), "")
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    return kernel


def set_variables(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if "TZ" in variables:
        time.tzset()


def reseed() -> None:
    """Give a clone generators of its own. The guest's kernel has been reseeded already."""
    random.seed()
    ssl.RAND_add(os.urandom(32), 32)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


async def run(kernel: Any, request: dict[str, Any]) -> None:
    if request["reseed"]:
        reseed()
    if request["cwd"]:
        os.chdir(request["cwd"])
    set_variables(request["changed_env"])
    before = {name: os.environ.get(name) for name in request["env"]}
    set_variables(request["env"])
    try:
        channel.running = True
        channel.write(b"\n")
        reply = await kernel.do_execute(request["code"], silent=False)
        channel.running = False
        channel.error = channel.error or (reply if reply["status"] == "error" else None)
    except (KeyboardInterrupt, asyncio.CancelledError):  # It came just before or after the code itself.
        channel.running = False
        channel.error = {"ename": "KeyboardInterrupt", "evalue": "", "traceback": []}
    set_variables(before)


async def rehearse(kernel: Any, modules: list[str]) -> None:
    """Go through what first runs do, so that a snapshot holds it, and then forget the variables and the history."""
    for name in modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    cells = ["1 / 0"] if modules else []
    if "pandas" in modules:
        cells.append("import pandas; pandas.DataFrame({'a': [1.5]})")
    if "matplotlib.pyplot" in modules:
        cells.append("import matplotlib.pyplot as plt; plt.figure(figsize=(1, 1)); plt.plot([0, 1]); plt.show()")
    for code in (*cells, "x = 1; print(x); x + 1"):
        await run(kernel, {"code": code, "reseed": True, "cwd": ".", "changed_env": {}, "env": {}})
    if modules:
        gc.freeze()  # Or each collection in a clone would copy all the pages that it shares with the others.
    kernel.shell.reset()


async def serve() -> None:
    kernel = start_kernel()
    while True:
        request = await channel.request()
        await (rehearse(kernel, request["preload"]) if "preload" in request else run(kernel, request))
        channel.finish()


if __name__ == "__main__":
    with contextlib.suppress(RuntimeError):  # `exit()` stops the loop.
        asyncio.new_event_loop().run_until_complete(serve())
