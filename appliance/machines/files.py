"""Copies and checks the large, mostly empty files that hold a VM's memory and disk."""

import errno
import fcntl
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

BLOCK = 64 * 1024
ZEROS = bytes(BLOCK)
FICLONE = 0x40049409


def clone(source: int, target: Path, size: int) -> None:
    """Copy the first `size` bytes of `source` to a new file, sharing blocks where possible and keeping holes."""
    with open(target, "xb", buffering=0) as copy:
        try:
            fcntl.ioctl(copy, FICLONE, source)
        except OSError:
            for start, end in _extents(source, size):
                copy.seek(start)
                while start < end and (sent := os.sendfile(copy.fileno(), source, start, end - start)):
                    start += sent
        copy.truncate(size)


def compact(source: int, target: Path, size: int) -> None:
    """Copy a file as `clone` does, but turn runs of zeros into holes too."""
    with open(target, "xb") as copy:
        for offset, block in _blocks(source, size):
            copy.seek(offset)
            copy.write(block)
        copy.truncate(size)


def checksum(path: Path) -> str:
    """Return a checksum that detects damage, not forgery. It ignores which runs of zeros are holes."""
    with open(path, "rb") as file:
        size, value = os.fstat(file.fileno()).st_size, 0
        for offset, block in _blocks(file.fileno(), size):
            value = zlib.crc32(block, zlib.crc32(offset.to_bytes(8, "big"), value))
    return f"{size}:{value:08x}"


def _extents(source: int, size: int) -> Iterator[tuple[int, int]]:
    end = 0
    while end < size:
        try:
            start = os.lseek(source, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = min(os.lseek(source, start, os.SEEK_HOLE), size)
        yield start, end


def _blocks(source: int, size: int) -> Iterator[tuple[int, bytes]]:
    """Yield the aligned blocks that are not all zeros."""
    done = 0
    for start, end in _extents(source, size):
        for offset in range(max(done, start - start % BLOCK), end, BLOCK):
            block = os.pread(source, min(BLOCK, size - offset), offset)
            if not ZEROS.startswith(block):
                yield offset, block
            done = offset + BLOCK
