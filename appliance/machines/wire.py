"""The launcher's wire format: one line of JSON each way, which may carry one descriptor."""

import json
import os
import socket
from typing import Any


def send(connection: socket.socket, message: dict[str, Any], descriptor: int | None = None) -> None:
    line = json.dumps(message).encode() + b"\n"
    sent = 0 if descriptor is None else socket.send_fds(connection, [line], [descriptor])
    if sent < len(line):
        connection.sendall(line[sent:])


def receive(connection: socket.socket, limit: int) -> tuple[dict[str, Any], int | None]:
    """Receive a message and its descriptor, which the caller must close. Raise ValueError if it is malformed."""
    line, descriptors = bytearray(), list[int]()
    try:
        while not line.endswith(b"\n"):
            chunk, more, _, _ = socket.recv_fds(connection, 65536, 1)
            descriptors += more
            for descriptor in more:
                os.set_inheritable(descriptor, False)
            if not chunk:
                raise ConnectionResetError("the connection closed before the message ended")
            line += chunk
            if len(line) > limit or len(descriptors) > 1:
                raise ValueError("the message is too large")
        try:
            message = json.loads(line)
        except RecursionError:
            raise ValueError("the message is nested too deeply") from None
        if not isinstance(message, dict):
            raise ValueError("the message is not an object")
        return message, descriptors.pop() if descriptors else None
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
