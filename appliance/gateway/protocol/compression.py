"""Passes a compressed reply on unchanged, as far as a decoded copy of it shows no secret."""

import re
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any

from appliance.gateway.protocol.heads import ResponseHead
from appliance.gateway.protocol.masking import Mask, Masker
from appliance.gateway.protocol.replies import Failure

FREE_BYTES, MOST_RATIO = 1 << 30, 100  # The decoded copy may be so large, plus so many times what has arrived.
MOST_HELD = 1 << 20

_PIECE, _STEP = 16 * 1024, 256 * 1024
_GZIP_START, _GZIP_OR_ZLIB, _RAW_DEFLATE = b"\x1f\x8b\x08", 47, -15
# Servers and uploaders put a character set or a media type here by mistake, and clients then take the body as it is.
_NO_ENCODING = re.compile(rb"|identity|none|aws-chunked|binary|text|[78]bit|utf-?8|(?:us-)?ascii|iso-8859-\d+|\w+/.+")


def checker(reply: ResponseHead, mask: Mask) -> "Checker | None":
    """Return None if the body is not encoded. Raises Failure if it is, in a way that cannot be checked."""
    codings = [coding for coding in reply.tokens(b"content-encoding") if not _NO_ENCODING.fullmatch(coding)]
    if not codings:
        return None
    if codings not in ([b"gzip"], [b"x-gzip"], [b"deflate"]):
        raise _uncheckable("is compressed in another way than once by gzip or deflate")
    if reply.status == 206:
        raise _uncheckable("is a part of a compressed file")
    return Checker(mask, codings == [b"deflate"])


class Checker:
    """A compressed byte is let go once a Masker has passed both it and all that was decoded up to it."""

    def __init__(self, mask: Mask, deflate: bool) -> None:
        self._raw, self._decoded, self._deflate = Masker(mask), Masker(mask), deflate
        self._member: Any = None  # zlib's decoder, while inside a member
        self._first, self._undecoded, self._held = True, b"", bytearray()
        self._raw_seen = self._raw_passed = self._decoded_seen = self._decoded_passed = self._let_go = 0
        self._marks: deque[tuple[int, int]] = deque()  # how much had arrived, and how much that decoded to

    @property
    def holding(self) -> bool:
        return bool(self._held)

    def also(self, mask: Mask) -> None:
        self._raw.also(mask)
        self._decoded.also(mask)

    def check(self, data: bytes) -> Iterator[None]:
        """Takes in more of the body, and yields whenever it is time to let other work run. Raises Failure."""
        work = 0
        for start in range(0, len(data), _PIECE):
            piece = data[start : start + _PIECE]
            self._held += piece
            self._raw_seen += len(piece)
            self._raw_passed += len(self._raw.feed(piece))
            for decoded in self._decode(piece):
                self._decoded_seen += len(decoded)
                self._decoded_passed += len(self._decoded.feed(decoded))
                if self._decoded_seen > FREE_BYTES + MOST_RATIO * self._raw_seen:
                    raise _uncheckable(f"unpacks to over {MOST_RATIO} times its size")
                if (work := work + len(decoded) + 1024) >= _STEP:
                    work = 0
                    yield
            if self._raw.found or self._decoded.found:
                raise Failure(
                    "uncheckable_reply", "its reply holds the secret, and is compressed, so it cannot be masked"
                )
            if self._marks and self._marks[-1][1] == self._decoded_seen:
                self._marks.pop()
            self._marks.append((self._raw_seen, self._decoded_seen))

    def take(self, last: bool = False) -> bytes:
        """Return the bytes that are now known to be clean, which at the end of the body is all of them."""
        while len(self._marks) > 1 and self._marks[1][1] <= self._decoded_passed:
            self._marks.popleft()
        clean = self._marks[0][0] if self._marks and self._marks[0][1] <= self._decoded_passed else 0
        size = len(self._held) if last else max(0, min(clean, self._raw_passed) - self._let_go)
        passed, self._let_go = bytes(self._held[:size]), self._let_go + size
        del self._held[:size]
        if len(self._held) > MOST_HELD:
            raise _uncheckable("has a long run of bytes that unpack to nothing")
        return passed

    def release(self) -> bytes:
        """For when the upstream pauses, as `Masker.release`."""
        self._raw_passed += len(self._raw.release())
        self._decoded_passed += len(self._decoded.release())
        return self.take()

    def _decode(self, piece: bytes) -> Iterator[bytes]:
        data, self._undecoded = self._undecoded + piece, b""
        while self._member or (data := self._begin_member(data)):
            try:
                decoded = self._member.decompress(data, _STEP)
            except zlib.error:
                raise _uncheckable("is not valid gzip or deflate") from None
            yield decoded
            if self._member.eof:
                data, self._member = self._member.unused_data, None
            elif not (data := self._member.unconsumed_tail) and len(decoded) < _STEP:
                return

    def _begin_member(self, data: bytes) -> bytes:
        """Return `data` from the start of the next member, or nothing. Some clients skip what lies between two."""
        if self._first and len(data) >= 2:
            has_header = data[0] & 0x0F == 8 and int.from_bytes(data[:2]) % 31 == 0  # Both forms are called deflate.
            self._member = zlib.decompressobj(_RAW_DEFLATE if self._deflate and not has_header else _GZIP_OR_ZLIB)
            self._first = False
            return data
        if self._deflate and data and not self._first:  # Another stream could begin anywhere, and has no mark.
            raise _uncheckable("goes on after the end of its deflate stream")
        if (start := data.find(_GZIP_START)) < 0:
            self._undecoded = data[1 - len(_GZIP_START) :]
            return b""
        self._member = zlib.decompressobj(_GZIP_OR_ZLIB)
        return data[start:]


def _uncheckable(how: str) -> Failure:
    return Failure("uncheckable_reply", f"its reply {how}, so it cannot be checked for the secret")
