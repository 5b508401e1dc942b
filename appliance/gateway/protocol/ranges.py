"""Keeps a byte range from cutting a secret into pieces that the mask would not know.

The upstream is asked for a secret's length more on either side. All of that is masked, and then trimmed to the range.
"""

import re
from typing import NamedTuple

from appliance.gateway.protocol.bodies import Body, Sized
from appliance.gateway.protocol.heads import RequestHead, ResponseHead
from appliance.gateway.protocol.masking import Mask, Masker
from appliance.gateway.protocol.replies import Failure

# Azure's storage prefers its own header, and Apache once read the last one.
HEADERS = (b"x-ms-range", b"range", b"request-range")

_ONE_RANGE = re.compile(rb"bytes *= *([0-9]{0,18}) *- *([0-9]{0,18})", re.IGNORECASE)
_CONTENT_RANGE = re.compile(rb"bytes[ =] *([0-9]{1,18})-([0-9]{1,18})/([0-9]{1,18}|\*)", re.IGNORECASE)
_DIGESTS = (b"content-md5", b"content-digest", b"x-ms-content-crc64")  # These describe the wider part.
_UNCHECKABLE = "it sent a part that cannot be checked for the secret; ask with GET and Range: bytes=FIRST-LAST"


class Range(NamedTuple):
    """As in the header: without `first`, `last` is a number of bytes at the end."""

    first: int | None
    last: int | None

    def widened(self, margin: int) -> bytes:
        first = b"" if self.first is None else b"%d" % max(0, self.first - margin)
        last = b"" if self.last is None else b"%d" % (self.last + margin)
        return b"bytes=%b-%b" % (first, last)


class TrimmingMasker(Masker):
    """Masks all that it is fed, and passes on only `size` bytes, after the first `skip`."""

    def __init__(self, mask: Mask, skip: int, size: int, whole: int) -> None:
        """`whole` is how many bytes the upstream has announced."""
        super().__init__(mask)
        self._skip, self._size, self._left = skip, size, whole

    def feed(self, data: bytes, last: bool = False) -> bytes:
        self._left -= len(data)
        if last and self._left > 0:  # What is held back may be the start of a secret.
            raise Failure("upstream_closed", "its reply is shorter than its Content-Range says")
        return super().feed(data, last)

    def _pass(self, seen: bytes, masked: bytes, size: int) -> bytes:
        data = super()._pass(seen, masked, size)
        wanted = data[self._skip : self._skip + self._size]
        self._skip, self._size = max(0, self._skip - len(data)), self._size - len(wanted)
        return wanted


class RangeRequest:
    """A request with one of HEADERS, to a host whose replies are masked."""

    def __init__(self, head: RequestHead, mask: Mask) -> None:
        """Rewrites `head` to ask for the wider range. For several ranges or a faulty one, it asks for the whole."""
        self._margin, self._method = mask.longest - 1, head.method
        self._range: Range | None = None
        name = next(name for name in HEADERS if name in head.values)
        # Other units, such as an API's `items=0-9`, and the range that an upload names, are the server's business.
        if head.method in ("GET", "HEAD") and head.values[name].lower().startswith(b"bytes"):
            self._range = _parse(head.values[name])
            head.remove(*HEADERS)
            if self._range:
                head.add(name.title(), self._range.widened(self._margin))

    def answer(self, reply: ResponseHead, body: Body, mask: Mask) -> tuple[Masker, Body]:
        """Rewrites `reply` for the range that was asked. Returns its masker, and the framing for the guest.

        Raises Failure for a part that lacks the margins.
        """
        content_range = reply.values.get(b"content-range", b"")
        if reply.status >= 300:
            return Masker(mask), body
        part = _CONTENT_RANGE.fullmatch(content_range)
        if not (part and self._range):
            in_bytes = content_range.lower().startswith(b"bytes")
            if in_bytes or (reply.status == 206 and (self._range or not content_range)):
                raise Failure("uncheckable_reply", _UNCHECKABLE)
            return Masker(mask), body
        start, end, total = int(part[1]), int(part[2]), None if part[3] == b"*" else int(part[3])
        if reply.status != 206 and start == 0 and end + 1 == total:  # The whole, with a needless header.
            return Masker(mask), body
        first, last = self._deliverable(self._range, start, end, total)
        size = max(0, last - first + 1)
        reply.remove(b"content-range", b"content-length", *_DIGESTS)
        reply.add(b"Content-Length", b"%d" % size)
        if size:
            reply.add(b"Content-Range", b"bytes %d-%d/%b" % (first, last, part[3]))
        elif total is not None and first >= total:  # Only the margin lay within the file.
            reply.set_status(416, b"Range Not Satisfiable")
            reply.add(b"Content-Range", b"bytes */%d" % total)
        else:
            raise Failure("uncheckable_reply", _UNCHECKABLE)
        whole = 0 if self._method == "HEAD" else end - start + 1
        return TrimmingMasker(mask, first - start, size, whole), Sized(size)

    def _deliverable(self, asked: Range, start: int, end: int, total: int | None) -> tuple[int, int]:
        """The first and last byte that were asked for and have both margins. A server may send less than was asked."""
        first, last = asked
        if first is None:
            first, last = max(0, (end + 1 if total is None else total) - (last or 0)), None
        if start > max(0, first - self._margin):
            raise Failure("uncheckable_reply", _UNCHECKABLE)
        safe = end if end + 1 == total else end - self._margin
        return first, safe if last is None else min(last, safe)


def _parse(value: bytes) -> Range | None:
    if not (match := _ONE_RANGE.fullmatch(value)):
        return None
    first, last = (int(number) if number else None for number in match.groups())
    valid = bool(last) if first is None else last is None or first <= last
    return Range(first, last) if valid else None
