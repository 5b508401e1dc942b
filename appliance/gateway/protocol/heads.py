"""Reads the head of an HTTP/1 message.

httptools judges a request's headers as they arrive. The gateway then writes every head anew from its parts, and
frames every body itself, so that the next hop cannot read a message in another way than policy did.
"""

import re

import httptools

from appliance.policy.rules import METHOD_PATTERN

MAX_FIELDS = 256

_METHOD = METHOD_PATTERN.encode()
_REQUEST_LINE = re.compile(rb"(%b) ([^\x00-\x20\x7f#]+) HTTP/1\.([01])" % _METHOD)
_REQUEST_START = re.compile(rb"(?:\r\n)?(?:%b(?: [/*hH]| ?\Z)|CONNECT |\r?\Z)" % _METHOD)
_STATUS_LINE = re.compile(rb"HTTP/1\.([01]) ([1-9][0-9][0-9])(?: ([^\x00-\x08\x0a-\x1f\x7f]*))?")
# Servers that pass headers on as variables read "_" as "-".
_KEYS = bytes.maketrans(b"ABCDEFGHIJKLMNOPQRSTUVWXYZ_", b"abcdefghijklmnopqrstuvwxyz-")
_UNDERSCORE = ord("_")  # `in` tries a bytes operand as a number first, at the cost of an exception.
_SINGLE = frozenset({b"host", b"content-length", b"transfer-encoding"})
_BAD_REQUEST_LINE = "the request line is not that of HTTP/1.1"
_HTTP2 = "HTTP/2 is not offered; use HTTP/1.1, or a tcp:// rule for gRPC"


class Malformed(Exception):
    """The message says why, and repeats nothing of the input."""


class Oversized(Exception):
    """The message names the limit."""


def header_key(name: bytes) -> bytes:
    return name.translate(_KEYS)


class Head:
    """`lines` has each header's key and its whole line; `values` has each key's values, joined by commas."""

    modern: bool  # HTTP/1.1, not 1.0

    def __init__(self, raw: bytes) -> None:
        self.raw = raw
        first, *lines = raw[:-4].removeprefix(b"\r\n").split(b"\r\n")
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
            if key in _SINGLE and (key in values or _UNDERSCORE in name):
                raise Malformed(f"the header {key.decode().title()} is repeated or disguised")
            values[key] = values[key] + b", " + value.strip() if key in values else value.strip()
            keep((key, line))

    def _read_first_line(self, line: bytes) -> None:
        raise NotImplementedError

    def remove(self, *keys: bytes) -> None:
        self.lines = [(key, line) for key, line in self.lines if key not in keys]
        for key in keys:
            self.values.pop(key, None)

    def add(self, name: bytes, value: bytes) -> None:
        """Adds a header that the head does not have."""
        self.lines.append((header_key(name), b"%b: %b" % (name, value)))
        self.values[header_key(name)] = value

    def tokens(self, key: bytes) -> list[bytes]:
        value = self.values.get(key)
        return [token.strip() for token in header_key(value).split(b",")] if value else []

    @property
    def keeps_alive(self) -> bool:
        return self.modern and self.values.get(b"connection", b"").lower().find(b"close") < 0


class RequestHead(Head):
    def _read_first_line(self, line: bytes) -> None:
        if not self.raw.count(b"\n") == self.raw.count(b"\r") == self.raw.count(b"\r\n"):
            raise Malformed("a line does not end in CRLF")
        if not (match := _REQUEST_LINE.fullmatch(line)):
            raise Malformed(_BAD_REQUEST_LINE)
        self.method, self.target, self.modern = match[1].decode(), match[2], match[3] == b"1"


class ResponseHead(Head):
    """Made by `reply_heads`, which has checked or repaired its bytes."""

    def _read_first_line(self, line: bytes) -> None:
        if not (match := _STATUS_LINE.fullmatch(line)):
            raise Malformed("the status line is not that of HTTP/1.1")
        self.modern, self.status, self.phrase = match[1] == b"1", int(match[2]), match[3] or b""

    def set_status(self, status: int, phrase: bytes) -> None:
        self.status, self.phrase = status, phrase


class HeadReader:
    """Collects the head of one request, from pieces of any size."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._parser: httptools.HttpRequestParser | None = None  # until the request line is whole
        self._seen = b""

    def feed(self, data: bytes) -> tuple[bytes, bytes] | None:
        """The head and the bytes after it, once it is whole. Raises Malformed or Oversized."""
        known = len(self._seen)
        seen = self._seen = self._seen + data
        end = seen.find(b"\r\n\r\n", known - 3 if known > 3 else 0, self._limit) + 4
        whole = end >= 4
        stop = end if whole else self._limit
        if self._parser:
            self._judge(self._parser, seen[known:stop])
        elif not (seen.startswith((b"GET /", b"POST /")) or could_be_http(seen)):
            raise Malformed("it is not HTTP; another protocol needs a tcp:// rule")
        elif (line_end := seen.find(b"\n", known if known > 2 else 2, stop)) >= 0:
            if not seen.endswith((b" HTTP/1.1\r", b" HTTP/1.0\r"), 0, line_end):
                raise Malformed(_HTTP2 if seen.startswith(b"PRI * HTTP/2") else _BAD_REQUEST_LINE)
            # httptools knows only a list of methods, and takes no raw UTF-8 in a target. RequestHead judges those two.
            self._parser = httptools.HttpRequestParser(None)
            self._judge(self._parser, b"GET /" + seen[line_end - 10 : stop])
        if whole:
            return seen[:end], seen[end:]
        if len(seen) >= self._limit:
            raise Oversized(f"its headers exceed {self._limit} bytes")
        return None

    @staticmethod
    def _judge(parser: httptools.HttpRequestParser, data: bytes) -> None:
        try:
            parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            pass
        except httptools.HttpParserError as error:
            raise Malformed(f"it is not valid HTTP/1.1 ({error})") from None


def could_be_http(start: bytes) -> bool:
    """Whether a request can begin with these bytes."""
    return bool(_REQUEST_START.match(start))
