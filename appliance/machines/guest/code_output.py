"""Turns the records of a run into text, results and an error. The code itself can write any of them."""

import codecs
import json
import math
import re
import struct
from collections.abc import Iterator
from typing import Any

from appliance.machines.guest.errors import GuestMisbehaved

MOST_OUTPUT = 16 << 20
LARGEST_RESULT = 8 << 20
MOST_RESULTS = 1000
MOST_VALUES = 500_000  # in all of a run's results. Each takes far more memory as an object than as text.
_DEEPEST = 100
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+(?:"|\\?\Z)', re.DOTALL)
_HEAD = struct.Struct("!cI")
_STREAMS = {b"o": "stdout", b"e": "stderr"}

TEXT_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "application/javascript": "javascript",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
}
JSON_FORMATS = {"application/json": "json", "e2b/data": "data"}

Message = dict[str, Any]


def error(name: str, value: str, traceback: str = "") -> Message:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


class Decoder:
    """`error` is the first that the run has had. It is kept for the end, since a run has at most one."""

    def __init__(self) -> None:
        self.error: Message | None = None
        self.results = 0
        self._size = self._lines = self._values = 0
        self._line = bytearray()
        self._texts = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in _STREAMS.values()}

    def feed(self, records: bytes) -> Iterator[Message]:
        at = 0
        while at < len(records):
            if len(records) - at < _HEAD.size:
                raise GuestMisbehaved("the sandbox's agent sent output that is cut short")
            source, size = _HEAD.unpack_from(records, at)
            at += _HEAD.size + size
            self._size += size
            if at > len(records) or not size or self._size > MOST_OUTPUT:
                raise GuestMisbehaved("the sandbox's agent sent output of an impossible size")
            if stream := _STREAMS.get(source):
                if text := self._texts[stream].decode(records[at - size : at]):
                    yield {"type": stream, "text": text}
            else:
                yield from self._messages(records[at - size : at])

    def rest(self) -> Iterator[Message]:
        for stream, decoder in self._texts.items():
            if text := decoder.decode(b"", final=True):
                yield {"type": stream, "text": text}

    def _messages(self, data: bytes) -> Iterator[Message]:
        *ends, beginning = data.split(b"\n")
        for end in ends[: max(MOST_RESULTS + 2 - self._lines, 0)]:  # The first line of a run is empty.
            line, self._line = self._line + end, bytearray()
            self._lines += 1
            if line and (result := self._message(line)):
                self.results += 1
                yield result
        self._line += beginning

    def _message(self, line: bytearray) -> Message | None:
        if self._lines > MOST_RESULTS + 1:
            return self._fail(
                "TooManyResults", f"a run returns at most {MOST_RESULTS:,} results; the rest were dropped"
            )
        if len(line) <= LARGEST_RESULT and not self._count_values(line):
            return self._fail(
                "ResultTooLarge",
                f"a result was dropped: a run's results hold at most {MOST_VALUES:,} values, "
                "so make it smaller, or write it to a file and download that",
            )
        try:
            message = {"type": "too_large", "size": len(line)} if len(line) > LARGEST_RESULT else _parse(line)
        except (ValueError, RecursionError):
            message = None
        match message:
            case {"type": "result", "main": bool(main), "formats": dict(formats)}:
                return _result(formats, main)
            case {"type": "error", "name": str(name), "value": str(value), "traceback": str(traceback)}:
                return self._fail(name, value, traceback)
            case {"type": "too_large", "size": int(size)}:
                return self._fail(
                    "ResultTooLarge",
                    f"a result or an error of {size:,} bytes was dropped; the limit is {LARGEST_RESULT >> 20} MiB, "
                    "so make it smaller, or write it to a file and download that",
                )
        return self._fail("UnreadableResult", "the kernel sent something that is not a result")

    def _count_values(self, line: bytearray) -> bool:
        """Return whether the run is within MOST_VALUES. Nothing is parsed to find that out."""
        outside, strings = _STRING.subn(b"", line, max(MOST_VALUES - self._values, 0) + 1)
        self._values += max(strings, sum(map(outside.count, b"[{,")))
        return self._values <= MOST_VALUES

    def _fail(self, name: str, value: str, traceback: str = "") -> Any:
        self.error = self.error or error(name, value, traceback)


def _parse(line: bytearray) -> Any:
    """NaN and infinities become null, since JSON has no form for them."""

    def finite(text: str) -> float | None:
        return number if math.isfinite(number := float(text)) else None

    message = json.loads(line, parse_constant=finite, parse_float=finite)
    # What is nested almost too deeply to be read here could not be written again further down the stack.
    level: list[Any] = [[message]]
    for _ in range(_DEEPEST):
        inner = (item for one in level for item in (one.values() if isinstance(one, dict) else one))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return message
    raise ValueError("nested too deeply")


def _result(formats: dict[str, Any], main: bool) -> Message:
    result: Message = {"type": "result", "is_main_result": main}
    for media_type, value in formats.items():
        if media_type in TEXT_FORMATS and isinstance(value, str):
            result[TEXT_FORMATS[media_type]] = value.strip() if media_type.startswith("image/") else value
        elif media_type in JSON_FORMATS:
            result[JSON_FORMATS[media_type]] = value
        else:
            result.setdefault("extra", {})[media_type] = value
    return result
