"""The process that reads a stranger's archive. It is never root by then, and its memory is bounded.

`oci.py` starts it in an empty folder, with a request as its argument. It answers in JSON, one document a line.
"""

import errno
import json
import lzma
import os
import resource
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import zlib
from contextlib import suppress
from typing import IO, Any

import zstandard

from appliance.errors import Invalid, Problem, TooLarge, Unavailable
from appliance.images.debian import COMPRESSION
from appliance.images.oci_archive import Archive, decompressed
from appliance.images.oci_layers import PIECE, Metered, Stack

RESULT = "image.squashfs"
MEMORY = 2 << 30
_DAMAGE = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError)
_NONSENSE = (KeyError, TypeError, ValueError, AttributeError, RecursionError, OverflowError)


def main(request: dict[str, Any]) -> None:
    if os.geteuid() == 0:
        os.setgroups([])
        os.setgid(request["gid"])
        os.setuid(request["uid"])
    os.umask(0o077)
    os.nice(10)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        _say(**_convert(request))
    except Problem as error:
        _refuse(error)
    except _DAMAGE as error:
        _refuse(Invalid(f"the archive is damaged: {error}"))
    except _NONSENSE as error:
        _refuse(Invalid(f"the archive does not describe an image as it should ({type(error).__name__}: {error})"))
    except MemoryError:
        _refuse(TooLarge(f"reading the archive takes more than the limit of {MEMORY >> 30} GiB of memory"))
    except OSError as error:  # With no number it is a decompressor's.
        theirs = error.errno in (None, errno.ENAMETOOLONG, errno.EINVAL)
        _refuse(Invalid(f"the archive is damaged: {error}") if theirs else Unavailable(f"cannot unpack: {error}"))


def _convert(request: dict[str, Any]) -> dict[str, Any]:
    stack = Stack(request["limit"])
    with open(request["descriptor"], "rb") as file:
        found = _add_image(stack, file, request["tag"]) if request["is_image"] else _add_root(stack, file)
    _say(progress="merging the layers")
    stack.merge(request["umoci"])
    _say(progress="packing")
    _pack(stack, request["sqfstar"])
    return found


def _add_root(stack: Stack, file: IO[bytes]) -> dict[str, Any]:
    _say(progress="checking the files")
    stack.add(file)
    return {"name": "", "settings": {}}


def _add_image(stack: Stack, file: IO[bytes], tag: str) -> dict[str, Any]:
    with tempfile.TemporaryFile(dir=".") as inflated:
        if (content := decompressed(file)) is not file:
            _say(progress="decompressing")
            metered, file = Metered(content, stack.limit), inflated
            metered.padding = b""
            inflated.writelines(iter(lambda: metered.read(PIECE), b""))
            inflated.seek(0)
        archive = Archive(file)
        image = archive.describe(tag)
        for number, (member, digest) in enumerate(image.layers, 1):
            _say(progress=f"checking layer {number} of {len(image.layers)}")
            if stack.add(decompressed(archive.open(member))) != digest:
                raise Invalid(f"the archive is damaged: layer {number} does not match its digest")
    if not stack.originals:
        raise Invalid("the image has no files")
    return {"name": image.name, "settings": image.settings}


def _pack(stack: Stack, sqfstar: str) -> None:
    """The newest file's time stands in for the present, so that one archive always gives one digest."""
    variables = {**os.environ, "SOURCE_DATE_EPOCH": str(max(original.mtime for original in stack.originals))}
    root = ("-root-mode", "755", "-root-uid", "0", "-root-gid", "0")
    effort = ("-processors", str(min(os.cpu_count() or 1, 4)), "-mem", "256M")
    command = [sqfstar, "-quiet", "-no-progress", *root, *effort, *COMPRESSION, RESULT]
    with open("packer.log", "w+b") as log:
        packer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=variables)
        assert packer.stdin
        with suppress(BrokenPipeError), packer.stdin:
            packer.stdin.writelines(stack.tar())
        if packer.wait():
            log.seek(0)
            raise Invalid(f"the image cannot be packed: {' '.join(log.read(300).decode(errors='replace').split())}")


def _end_with_parent() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _say(**document: Any) -> None:
    print(json.dumps(document), flush=True)


def _refuse(error: Problem) -> None:
    _say(error=str(error)[:1000], code=error.code)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
