"""Masks secrets in a reply while it streams."""

from collections.abc import Iterable
from typing import NamedTuple

_FILLERS = b"*#x~-+=_" + bytes(range(256))


class Mask:
    """The strings to hide. Each is overwritten in place, so a Content-Length stays true."""

    def __init__(self, needles: Iterable[bytes]) -> None:
        self.needles = tuple(dict.fromkeys(filter(None, needles)))
        self.longest = max(map(len, self.needles), default=1)
        # A filler that is in no secret cannot complete one.
        self._filler = next(bytes([byte]) for byte in _FILLERS if not any(byte in needle for needle in self.needles))

    def apply(self, data: bytes, onto: bytes | None = None) -> bytes:
        """`onto`, by default `data`, with every byte overwritten that in `data` is part of a secret."""
        masked = None
        for needle in self.needles:
            at = data.find(needle)
            while at >= 0:
                masked = masked or bytearray(onto or data)
                masked[at : at + len(needle)] = self._filler * len(needle)
                at = data.find(needle, at + 1)
        return bytes(masked) if masked else onto or data

    def open_end(self, data: bytes) -> int:
        """The length of the longest end of `data` that could be the start of a secret."""
        longest, size = 0, len(data)
        for needle in self.needles:
            at = data.find(needle[0], max(0, size - len(needle) + 1))
            while at >= 0 and not needle.startswith(data[at:]):
                at = data.find(needle[0], at + 1)
            if at >= 0:
                longest = max(longest, size - at)
        return longest


class Redaction(NamedTuple):
    """What applies on a host and port to which a secret is bound, and to plain HTTP that carries the proxy's login."""

    removed: frozenset[bytes]  # keys of the client's headers; none if no secret is bound
    mask: Mask


class Masker:
    """Gives the same bytes as `Mask.apply` on the whole reply, however the reply is split.

    A guest sees how much is held back. If that depended on the secret, it could have an upstream serve its guesses
    and learn the secret byte by byte. So it depends only on the secret's length, until the upstream pauses.
    """

    def __init__(self, mask: Mask) -> None:
        self._mask = self._first = self._added = mask
        self._held = self._held_masked = b""
        self.found = False

    def also(self, mask: Mask) -> None:
        """From here on, hides these strings beside those that it began with."""
        if mask.needles != self._added.needles:
            self._mask, self._added = Mask([*self._first.needles, *mask.needles]), mask

    def feed(self, data: bytes, last: bool = False) -> bytes:
        """All but the end of an unfinished line. No secret has a line break."""
        seen = self._held + data
        masked = self._mask.apply(seen, None if self._held_masked == self._held else self._held_masked + data)
        self.found = self.found or masked != seen  # They are mostly one object, which compares at once.
        window = len(seen) if last else max(0, len(seen) - self._mask.longest + 1)
        return self._pass(seen, masked, window if last else max(window, seen.rfind(b"\n", window) + 1))

    @property
    def holding(self) -> bool:
        return bool(self._held)

    def release(self) -> bytes:
        """For when the upstream pauses: all that is held, but for bytes that could begin a secret."""
        return self._pass(self._held, self._held_masked, len(self._held) - self._mask.open_end(self._held))

    def _pass(self, seen: bytes, masked: bytes, size: int) -> bytes:
        self._held, self._held_masked = seen[size:], masked[size:]
        return masked[:size]
