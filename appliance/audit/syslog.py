"""Syslog on the wire: RFC 5424 messages, with octet counting, over TCP or TLS."""

import fcntl
import json
import re
import socket
import ssl
import struct
import termios
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

TIMEOUT = 10.0
LONGEST_MESSAGE = 8000  # rsyslog cuts a message at 8 KiB unless it is told otherwise.
_FACILITY = 13  # "log audit"
_SEVERITIES = {"alert": 1, "warning": 4, "info": 6}


@dataclass(frozen=True)
class Destination:
    host: str
    port: int
    tls: bool
    ca: str = ""


def frame(event: dict[str, Any]) -> bytes:
    """The message is the event in JSON, all ASCII and on one line."""
    priority = _FACILITY * 8 + _SEVERITIES.get(event["severity"], 6)
    host, kind = _word(socket.gethostname(), 255), _word(event["kind"], 32)
    header = f"<{priority}>1 {_word(event['time'], 32)} {host} fumehood - {kind} - "
    message = header + json.dumps(event, separators=(",", ":"))
    if len(message) > LONGEST_MESSAGE:
        message = header + _shortened(event, LONGEST_MESSAGE - len(header))
    return f"{len(message)} {message}".encode()


def _word(text: str, longest: int) -> str:
    return re.sub(r"[^!-~]", "_", str(text)[:longest]) or "-"


def _shortened(event: dict[str, Any], room: int) -> str:
    """Drop the largest fields and name them, since a message that the receiver cuts is no longer JSON."""
    event = {**event, "omitted": []}
    for name in sorted(event, key=lambda name: -len(json.dumps(event[name]))):
        del event[name]
        event["omitted"].append(name)
        if len(text := json.dumps(event, separators=(",", ":"))) <= room:
            break
    return text


def deliver(destination: Destination, frames: bytes) -> None:
    """Return only if the receiver has read all of `frames`; else raise OSError.

    Syslog has no acknowledgement. But a receiver that closes with bytes unread resets the connection, and one that
    closed before they came never acknowledges them. So a clean close in answer to ours is the receipt.
    """
    with socket.create_connection((destination.host, destination.port), TIMEOUT) as stream:
        if destination.tls:
            _send_in_tls(destination, stream, frames)
        else:
            stream.sendall(frames)
        stream.shutdown(socket.SHUT_WR)
        for _ in range(16):
            if not stream.recv(65536):
                break
        else:
            raise ConnectionError("the receiver answers, which no syslog server does")
        (unacknowledged,) = struct.unpack("i", fcntl.ioctl(stream, termios.TIOCOUTQ, bytes(4)))
        if unacknowledged > 1 or stream.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):  # Our close counts as 1.
            raise ConnectionError("the receiver closed the connection before it had read the events")


def _send_in_tls(destination: Destination, stream: socket.socket, frames: bytes) -> None:
    context = ssl.create_default_context(cadata=destination.ca or None)
    with context.wrap_socket(stream.dup(), server_hostname=destination.host) as secured:
        secured.sendall(frames)
        # Say goodbye without waiting for the answer: many receivers just close.
        secured.setblocking(False)
        with suppress(ssl.SSLWantReadError, ssl.SSLWantWriteError, ssl.SSLEOFError):
            secured.unwrap()
