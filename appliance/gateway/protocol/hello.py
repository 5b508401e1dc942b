"""Reads the server name and the offered protocols from a TLS ClientHello.

OpenSSL still does the handshake. Python's ssl module just cannot tell which protocols a client offered.
"""

from typing import NamedTuple

from appliance.gateway.protocol.heads import Malformed

HANDSHAKE = b"\x16"
NO_APPLICATION_PROTOCOL = b"\x15\x03\x03\x00\x02\x02\x78"

_MAX_BYTES = 64 * 1024
_MAX_RECORDS = 64
_MAX_ITEMS = 128
_SERVER_NAME, _ALPN = b"\x00\x00", b"\x00\x10"


class Hello(NamedTuple):
    server_name: bytes | None
    protocols: tuple[bytes, ...]


def parse_hello(data: bytes) -> Hello | None:
    """The hello at the start of `data`, or None if more is to come. Raises Malformed."""
    message, at = b"", 0
    for _ in range(_MAX_RECORDS):
        if data[at : at + 1] not in (HANDSHAKE, b"") or data[at + 1 : at + 2] not in (b"\x03", b""):
            break
        end = at + 5 + int.from_bytes(data[at + 3 : at + 5])
        if end > _MAX_BYTES:
            break
        if end > len(data):
            return None
        message, at = message + data[at + 5 : end], end
        if message[:1] not in (b"\x01", b""):
            break
        if len(message) >= 4 + int.from_bytes(message[1:4]):
            return _read(_take(message[1:], 3)[0])
    raise Malformed("the TLS hello is not valid")


def _read(body: bytes) -> Hello:
    rest = body[34:]  # after the version and the random
    for width in (1, 2, 1):  # session id, cipher suites, compression methods
        _, rest = _take(rest, width)
    extensions = dict(_items(_take(rest, 2)[0], tag=2, width=2)) if rest else {}
    names = _items(_take(extensions[_SERVER_NAME], 2)[0], tag=1, width=2) if _SERVER_NAME in extensions else []
    protocols = _items(_take(extensions[_ALPN], 2)[0], tag=0, width=1) if _ALPN in extensions else []
    if len(names) > 1:
        raise Malformed("the TLS hello names more than one server")
    return Hello(names[0][1] if names else None, tuple(value for _, value in protocols))


def _items(data: bytes, tag: int, width: int) -> list[tuple[bytes, bytes]]:
    items: list[tuple[bytes, bytes]] = []
    while data:
        if len(items) == _MAX_ITEMS:
            raise Malformed("the TLS hello is not valid")
        value, rest = _take(data[tag:], width)
        items.append((data[:tag], value))
        data = rest
    return items


def _take(data: bytes, width: int) -> tuple[bytes, bytes]:
    """A value that follows its length, and what comes after it."""
    end = width + int.from_bytes(data[:width])
    if end > len(data):
        raise Malformed("the TLS hello is not valid")
    return data[width:end], data[end:]
