"""Sends a guest's bytes so that a browser can only save them."""

import os
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from django.http import HttpResponse, HttpResponseBase
from django.utils.http import content_disposition_header

from appliance.access.callers import Caller
from appliance.errors import Unauthenticated
from appliance.logs import printable
from webui.streams import stream

BYTES = "application/octet-stream"
PIECE = 1 << 20


def of_file(caller: Caller, file: BinaryIO, name: str, offset: int = 0) -> HttpResponseBase:
    """Send the file from `offset` to its present end, and then close it."""
    size = max(file.seek(0, os.SEEK_END) - offset, 0)
    file.seek(offset)
    if size <= PIECE:
        with file:
            return _as_attachment(HttpResponse(file.read(size), content_type=BYTES), name)
    response = of_pieces(caller, _pieces(caller, file, size), name)
    response["Content-Length"] = size
    return response


def of_pieces(caller: Caller, pieces: Iterable[bytes], name: str) -> HttpResponseBase:
    return _as_attachment(stream(caller, pieces, BYTES), name)


def _pieces(caller: Caller, file: BinaryIO, size: int) -> Iterator[bytes]:
    with file:
        while size and (piece := file.read(min(PIECE, size))):
            if not caller.still_valid():
                raise Unauthenticated("the token or its account is no longer valid")
            size -= len(piece)
            yield piece


def _as_attachment(response: HttpResponseBase, name: str) -> HttpResponseBase:
    file_name = printable(name.rpartition("/")[2])[-200:] or "download"
    response["Content-Disposition"] = content_disposition_header(True, file_name) or "attachment"
    response["Content-Security-Policy"] = "default-src 'none'; sandbox"
    response["X-Content-Type-Options"] = "nosniff"
    return response
