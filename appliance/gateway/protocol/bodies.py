"""Finds where a message's body ends, and takes it out of its framing."""

import re

from appliance.gateway.protocol.heads import Head, Malformed, RequestHead, ResponseHead

LAST_CHUNK = b"0\r\n\r\n"

_CHUNK_LINE = re.compile(rb"([0-9A-Fa-f]{1,16})(?:[ \t]*;[^\x00-\x08\x0a-\x1f\x7f]*)?[ \t]*\r\n")
_MAX_LINE = 4096
_MAX_TRAILERS = 64
_LINES_PER_FEED = 512


class Sized:
    """A body with a Content-Length."""

    def __init__(self, length: int) -> None:
        self.left, self.done = length, not length

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        """The body's part of `data`, and the bytes that were not used."""
        payload, rest = data[: self.left], data[self.left :]
        self.left -= len(payload)
        self.done = not self.left
        return payload, rest


class UntilClose:
    """A reply that ends with its connection."""

    done = False

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        return data, b""

    def end(self) -> None:
        self.done = True


class Chunked:
    """A chunked body. Extensions and trailers are dropped: they could carry what policy never saw."""

    def __init__(self, lenient: bool = False) -> None:
        """With `lenient`, a line may end in a bare line feed."""
        self.done = False
        self._lenient = lenient
        self._left = 0
        self._line = b""
        self._after_data = False
        self._trailers: int | None = None

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        """As `Sized.feed`. A flood of tiny chunks is taken in portions, so bytes may be left before the end."""
        parts, at = [], 0
        for _ in range(_LINES_PER_FEED):
            if self._left:
                parts.append(data[at : at + self._left])
                at += len(parts[-1])
                self._left -= len(parts[-1])
            if self.done or at == len(data):
                break
            end = data.find(b"\n", at, at + _MAX_LINE) + 1 or len(data)
            self._line, at = self._line + data[at:end], end
            if len(self._line) > _MAX_LINE:
                raise Malformed("a line of the chunked body is too long")
            if self._line.endswith(b"\n"):
                line, self._line = self._line, b""
                self._read_line(line.rstrip(b"\r\n") + b"\r\n" if self._lenient else line)
        return b"".join(parts), data[at:]

    def _read_line(self, line: bytes) -> None:
        if self._trailers is not None:
            self._trailers += 1
            if not line.endswith(b"\r\n") or self._trailers > _MAX_TRAILERS:
                raise Malformed("the trailers of the chunked body are not valid")
            self.done = line == b"\r\n"
        elif self._after_data:
            if line != b"\r\n":
                raise Malformed("a chunk is longer than it says")
            self._after_data = False
        elif match := _CHUNK_LINE.fullmatch(line):
            self._left, self._after_data = int(match[1], 16), True
            self._trailers = None if self._left else 0
        else:
            raise Malformed("the size of a chunk is not valid")


Body = Sized | Chunked | UntilClose
_EMPTY = Sized(0)  # Feeding it changes nothing, so it can be shared.


def chunk(payload: bytes, last: bool = False) -> bytes:
    return (b"%x\r\n%b\r\n" % (len(payload), payload) if payload else b"") + (LAST_CHUNK if last else b"")


def request_body(head: RequestHead) -> Body:
    return _declared(head) or _EMPTY


def response_body(head: ResponseHead, method: str) -> Body:
    declared = _declared(head)
    return _EMPTY if method == "HEAD" or head.status < 200 or head.status in (204, 304) else declared or UntilClose()


def _declared(head: Head) -> Body | None:
    coding, length = head.values.get(b"transfer-encoding"), head.values.get(b"content-length")
    if coding is not None:
        if length is not None:
            raise Malformed("it has both Content-Length and Transfer-Encoding")
        if coding.lower() != b"chunked" or not head.modern:
            raise Malformed("the only Transfer-Encoding is chunked, on HTTP/1.1")
        return Chunked(lenient=isinstance(head, ResponseHead))
    if length is None:
        return None
    if not length.isdigit() or len(length) > 18:
        raise Malformed("its Content-Length is not a number")
    return Sized(int(length))
