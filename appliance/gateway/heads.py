"""Reads the head of an HTTP/1 message. Pure.

httptools judges each byte as it arrives. The gateway then writes every head anew from its parts, and frames every
body itself, so that the next hop cannot read a message in another way than policy did.
"""

import re

import httptools

MAX_FIELDS = 256

_REQUEST_LINE = re.compile(rb"([A-Z_-]+) ([^\x00-\x20\x7f#]+) HTTP/1\.([01])")
_STATUS_LINE = re.compile(rb"HTTP/1\.([01]) ([1-9][0-9][0-9])(?: ([^\x00-\x08\x0a-\x1f\x7f]*))?")
# Servers that pass headers on as variables read "_" as "-".
_KEYS = bytes.maketrans(b"ABCDEFGHIJKLMNOPQRSTUVWXYZ_", b"abcdefghijklmnopqrstuvwxyz-")
_SINGLE = frozenset({b"host", b"content-length", b"transfer-encoding"})


class Malformed(Exception):
    """The message says why, and repeats nothing of the input."""


class Oversized(Exception):
    """The message names the limit."""


def header_key(name: bytes) -> bytes:
    return name.translate(_KEYS)


class Head:
    """`lines` has each header's key and its whole line; `values` has each key's values, joined by commas."""

    __slots__ = ("lines", "modern", "raw", "values")

    modern: bool  # HTTP/1.1, not 1.0

    def __init__(self, raw: bytes) -> None:
        self.raw = raw
        first, *lines = raw[:-4].removeprefix(b"\r\n").split(b"\r\n")
        if not raw.count(b"\n") == raw.count(b"\r") == raw.count(b"\r\n"):
            raise Malformed("a line does not end in CRLF")
        if len(lines) > MAX_FIELDS:
            raise Oversized(f"it has more than {MAX_FIELDS} headers")
        self._read_first_line(first)
        self.lines: list[tuple[bytes, bytes]] = []
        self.values: dict[bytes, bytes] = {}
        keep, values = self.lines.append, self.values
        for line in lines:
            name, colon, value = line.partition(b":")
            if not colon or not name or name[0] <= 32 or name[-1] <= 32:
                raise Malformed("a header is folded, or has a space in its name")
            key = name.translate(_KEYS)
            if key in _SINGLE and (key in values or b"_" in name):
                raise Malformed(f"the header {key.decode().title()} is repeated or disguised")
            values[key] = values[key] + b", " + value.strip() if key in values else value.strip()
            keep((key, line))

    def _read_first_line(self, line: bytes) -> None:
        raise NotImplementedError

    def tokens(self, key: bytes) -> list[bytes]:
        value = self.values.get(key)
        return [token.strip() for token in header_key(value).split(b",")] if value else []

    @property
    def keeps_alive(self) -> bool:
        return self.modern and b"close" not in self.values.get(b"connection", b"").lower()


class RequestHead(Head):
    __slots__ = ("method", "target")

    def _read_first_line(self, line: bytes) -> None:
        if not (match := _REQUEST_LINE.fullmatch(line)):
            raise Malformed("the request line is not that of HTTP/1.1")
        self.method, self.target, self.modern = match[1].decode(), match[2], match[3] == b"1"


class ResponseHead(Head):
    __slots__ = ("phrase", "status")

    def _read_first_line(self, line: bytes) -> None:
        if not (match := _STATUS_LINE.fullmatch(line)):
            raise Malformed("the status line is not that of HTTP/1.1")
        self.modern, self.status, self.phrase = match[1] == b"1", int(match[2]), match[3] or b""


class HeadReader:
    """Collects one head, from pieces of any size."""

    __slots__ = ("_limit", "_parser", "_seen")

    def __init__(self, limit: int, response: bool = False) -> None:
        self._limit = limit
        self._parser = httptools.HttpResponseParser(None) if response else httptools.HttpRequestParser(None)
        self._seen = b""

    def feed(self, data: bytes) -> tuple[bytes, bytes] | None:
        """The head and the bytes after it, once it is whole. Raises Malformed or Oversized."""
        known = len(self._seen)
        seen = self._seen = self._seen + data
        end = seen.find(b"\r\n\r\n", known - 3 if known > 3 else 0, self._limit) + 4
        whole = end >= 4
        try:
            self._parser.feed_data(seen[known : end if whole else self._limit])
        except httptools.HttpParserUpgrade:
            pass
        except httptools.HttpParserInvalidMethodError:
            raise Malformed("it is not HTTP; another protocol needs a tcp:// rule") from None
        except httptools.HttpParserError as error:
            if seen.startswith(b"PRI * HTTP/2"):
                raise Malformed("HTTP/2 is not offered; use HTTP/1.1, or a tcp:// rule for gRPC") from None
            raise Malformed(f"it is not valid HTTP/1.1 ({error})") from None
        if whole:
            return seen[:end], seen[end:]
        if len(seen) >= self._limit:
            raise Oversized(f"its headers exceed {self._limit} bytes")
        return None
