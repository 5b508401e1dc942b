"""The guest's two ways to the host: vsock under Firecracker, the multiplexer's unix sockets under QEMU."""

import asyncio
import contextlib
import os
import socket

AGENT_PORT = 1024
EGRESS_PORT = 1025
BACKLOG = 1024


def _multiplexer() -> str:
    """The folder of the multiplexer's sockets, which init names where there is no vsock."""
    return os.environ.get("FUMEHOOD_MULTIPLEXER", "")


def listen() -> socket.socket:
    """A listening socket for the host's connections. It stays valid across a snapshot."""
    if folder := _multiplexer():
        listener = socket.socket(socket.AF_UNIX)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{folder}/agent")
        listener.bind(f"{folder}/agent")
    else:
        listener = socket.socket(socket.AF_VSOCK)
        listener.bind((socket.VMADDR_CID_ANY, AGENT_PORT))
    listener.listen(BACKLOG)
    return listener


async def dial() -> socket.socket:
    """A non-blocking stream to the gateway. If nobody listens, this raises OSError or the stream closes at once."""
    folder = _multiplexer()
    stream = socket.socket(socket.AF_UNIX if folder else socket.AF_VSOCK)
    try:
        stream.setblocking(False)
        if folder:
            stream.connect(f"{folder}/egress")  # A unix socket connects at once or not at all.
        else:
            await asyncio.get_running_loop().sock_connect(stream, (socket.VMADDR_CID_HOST, EGRESS_PORT))
    except BaseException:
        stream.close()
        raise
    return stream
