"""Reads the head of an upstream's reply as tolerantly as curl and Python do, and gives it one clean form."""

import re

from appliance.gateway.protocol.heads import MAX_FIELDS, Malformed, Oversized, ResponseHead, header_key

MAX_BYTES = 256 * 1024

_TOKEN = rb"[-!#$%&'*+.^_`|~0-9A-Za-z]++"
_TEXT = rb"[\t -~\x80-\xff]*+"
_CLEAN = re.compile(rb"HTTP/1\.[01] [1-9][0-9][0-9](?: %b)?\r\n(?:%b:%b\r\n)*+\r\n" % (_TEXT, _TOKEN, _TEXT))
_END = re.compile(rb"\n\r?\n")
_NAME = re.compile(_TOKEN)
_STATUS_LINE = re.compile(rb"(HTTP/1\.[01])[ \t]+([0-9]{3})(?:[ \t]+(.*))?")
_CONTROLS = bytes([*range(0x09), *range(0x0A, 0x20), 0x7F])
_CONTROLS_TO_SPACES = bytes.maketrans(_CONTROLS, b" " * len(_CONTROLS))
_FRAMING = (b"content-length", b"transfer-encoding")
# A line that cannot be read is dropped, unless it may be one of these, which say how to read the body.
_ESSENTIAL = re.compile(rb"\W*(content-length|transfer-encoding|content-encoding|content-range)\b")


class ReplyReader:
    """Collects one reply's head, from pieces of any size."""

    def __init__(self) -> None:
        self._seen = b""

    def feed(self, data: bytes) -> tuple[ResponseHead, bytes] | None:
        """The head and the bytes after it, once it is whole. Raises Malformed or Oversized."""
        known = len(self._seen)
        seen = self._seen = self._seen + data if known else data.lstrip(b"\r\n")
        if not known and (clean := _CLEAN.match(seen, 0, MAX_BYTES)):  # Nearly every head is clean, and comes whole.
            return _read_clean(clean[0]), seen[clean.end() :]
        if not b"HTTP/1.".startswith(seen[:7]):
            raise Malformed("it does not begin with a status line")
        if end := _END.search(seen, known - 2 if known > 2 else 0, MAX_BYTES):
            raw = seen[: end.end()]
            return _read_clean(raw) if _CLEAN.fullmatch(raw) else ResponseHead(_repaired(raw)), seen[end.end() :]
        if len(seen) >= MAX_BYTES:
            raise Oversized(f"its headers exceed {MAX_BYTES} bytes")
        return None


def _read_clean(raw: bytes) -> ResponseHead:
    """Reads a head whose lines are well formed. Its framing may still need repair."""
    try:
        head = ResponseHead(raw)
    except Malformed:
        return ResponseHead(_repaired(raw))
    length, coding = head.values.get(b"content-length"), head.values.get(b"transfer-encoding")
    if coding is None:
        plain = length is None or length.isdigit()
    else:
        plain = length is None and head.modern and coding.lower() == b"chunked"
    return head if plain else ResponseHead(_repaired(raw))


def _repaired(raw: bytes) -> bytes:
    """Writes the head anew. Its connection is not used again, in case the server meant something else."""
    if raw.count(b"\n") > 4 * MAX_FIELDS:
        raise Oversized(f"it has more than {MAX_FIELDS} headers")
    first, *lines = [line.translate(_CONTROLS_TO_SPACES).rstrip() for line in raw.split(b"\n")[:-2]]
    if not (status := _STATUS_LINE.fullmatch(first)):
        raise Malformed("its status line cannot be read")
    kept = []
    framing: dict[bytes, list[bytes]] = {key: [] for key in _FRAMING}
    for line in _unfolded(lines):
        name, colon, value = (part.strip() for part in line.partition(b":"))
        if not (colon and _NAME.fullmatch(name)):
            if essential := _ESSENTIAL.match(line.lower()):
                raise Malformed(f"the header {essential[1].decode().title()} cannot be read")
        elif name.lower() in framing:
            framing[name.lower()] += [item.strip().lower() for item in value.split(b",")]
        elif header_key(name) not in (*_FRAMING, b"host"):
            kept.append(b"%b: %b" % (name, value))
    first = b"HTTP/1.1 %b %b" % (status[2], status[3] or b"")
    return b"\r\n".join([first, *kept, *_framing(*framing.values()), b"Connection: close", b"", b""])


def _unfolded(lines: list[bytes]) -> list[bytes]:
    whole: list[bytes] = []
    for line in lines:
        if whole and line.startswith((b" ", b"\t")):
            whole[-1] += b" " + line.lstrip()
        else:
            whole.append(line)
    return whole


def _framing(lengths: list[bytes], codings: list[bytes]) -> list[bytes]:
    """The one header that says where the body ends, if any does. Chunks go before a length, as RFC 9112 has it."""
    if applied := set(codings) - {b"identity", b""}:
        if applied != {b"chunked"}:
            raise Malformed("the header Transfer-Encoding names another coding than chunked")
        return [b"Transfer-Encoding: chunked"]
    if not all(length.isdigit() and len(length) <= 18 for length in lengths):
        raise Malformed("the header Content-Length is not a number")
    if len(set(map(int, lengths))) > 1:
        raise Malformed("the header Content-Length is given with different values")
    return [b"Content-Length: " + length for length in lengths[:1]]
