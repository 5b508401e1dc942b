"""Takes uploads apart as they stream. Django's parser would spool them to disk, and cut each path to its last name."""

import re
import zlib
from collections import deque
from collections.abc import Iterable, Iterator

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError

from appliance.errors import Invalid

_PIECE = 1 << 18
_MOST_HEADER_BYTES = 1 << 15
# How browsers and httpx spell a quote or a control character in a file's name.
_ESCAPED = re.compile(r"%(22|0[0-9A-F]|1[0-9AC-F])")
# The parser's own reading of these cuts a name that looks like a Windows path down to its last part.
_PARAMETER = re.compile(r';\s*([^\s=;]+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s;]*))', re.DOTALL)


def gunzipped(pieces: Iterable[bytes]) -> Iterator[bytes]:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 16)
    try:
        for piece in pieces:
            while piece:
                if inflater.eof:
                    inflater = zlib.decompressobj(zlib.MAX_WBITS | 16)
                yield inflater.decompress(piece, _PIECE)
                piece = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
    except zlib.error as error:
        raise Invalid(f"the body is not gzip: {error}") from None
    if not inflater.eof:
        raise Invalid("the gzip body is cut short")


def files(pieces: Iterable[bytes], boundary: str) -> Iterator[tuple[str, Iterator[bytes]]]:
    """Each file of a multipart body: its name, and its content, which must be read before the next."""
    events = _events(pieces, boundary)
    header, headers, size = b"", {}, 0
    for kind, data in events:
        if (size := size + len(data)) > _MOST_HEADER_BYTES:
            raise Invalid("the headers of a part of the upload are too long")
        if kind in ("header_field", "header_value"):
            header += data if kind == "header_field" or b"\n" in header else b"\n" + data
        elif kind == "header_end":
            field, _, value = header.partition(b"\n")
            header, headers[field.lower()] = b"", value
        elif kind == "headers_finished":
            yield _file_name(headers.get(b"content-disposition", b"")), _content(events)
            headers, size = {}, 0


def _file_name(disposition: bytes) -> str:
    try:
        parameters = {key.lower(): quoted or bare for key, quoted, bare in _PARAMETER.findall(disposition.decode())}
    except UnicodeDecodeError:
        raise Invalid("a file's name in the upload is not UTF-8") from None
    name = re.sub(r'\\([\\"])', r"\1", parameters.get("filename", ""))
    return _ESCAPED.sub(lambda match: chr(int(match[1], 16)), name)


def _content(events: Iterator[tuple[str, bytes]]) -> Iterator[bytes]:
    for kind, data in events:
        if kind == "part_end":
            return
        yield data


def _events(pieces: Iterable[bytes], boundary: str) -> Iterator[tuple[str, bytes]]:
    """Turns the parser's callbacks into something that can be pulled."""
    queue: deque[tuple[str, bytes]] = deque()
    kinds = ("header_field", "header_value", "header_end", "headers_finished", "part_data", "part_end", "end")
    callbacks = {
        f"on_{kind}": lambda data=b"", start=0, end=0, kind=kind: queue.append((kind, bytes(data[start:end])))
        for kind in kinds
    }
    ended = False
    try:
        parser = MultipartParser(boundary.encode(), callbacks)  # type: ignore[arg-type]
        for piece in pieces:
            parser.write(piece)
            while queue:
                ended |= queue[0][0] == "end"
                yield queue.popleft()
    except FormParserError as error:
        raise Invalid(f"the multipart body is malformed: {error}") from None
    if not ended:
        raise Invalid("the multipart body is cut short")
