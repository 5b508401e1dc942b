"""Lets a request that waits notice that its client has gone, so that it gives back its thread and its place."""

import select
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from appliance.errors import Invalid

_client: ContextVar[socket.socket | None] = ContextVar("client", default=None)


@contextmanager
def serving(client: socket.socket) -> Iterator[None]:
    """Name the connection whose request this thread is answering."""
    mark = _client.set(client)
    try:
        yield
    finally:
        _client.reset(mark)


def check() -> None:
    """Raise if the client has closed its end. Outside a request this does nothing.

    Call it only once the request's body has been read: a client may close its end right after sending one.
    """
    if client := _client.get():
        poll = select.poll()
        poll.register(client, select.POLLRDHUP)
        if poll.poll(0):
            raise Invalid("the client closed its connection while this request was waiting")
