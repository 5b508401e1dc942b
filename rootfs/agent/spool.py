"""Holds commands' output, by offset, in space that the workload cannot take.

The space is one file, allocated at start and shared out in blocks. When it runs out, the oldest output that the host
has already read makes room, then that of commands that have ended. Callers hold the commands' lock.
"""

import os

BLOCK = 64 << 10
SIZE = 144 << 20  # Both streams of one command at their cap, and some to spare.
_KEPT_IN_MEMORY = 4096


class Spool:
    def __init__(self, folder: str, size: int = SIZE) -> None:
        os.makedirs(folder, exist_ok=True)
        self.file = os.open(f"{folder}/output", os.O_RDWR | os.O_CREAT, 0o600)
        os.posix_fallocate(self.file, 0, size)
        self.free = list(range(size - BLOCK, -1, -BLOCK))
        self.streams: dict[Stream, None] = {}  # Those that hold blocks, oldest first.

    def allocate(self) -> int | None:
        if not self.free:
            streams = list(self.streams)
            victim = next((stream for stream in streams if stream.first_block_was_read()), None)
            victim = victim or next((stream for stream in streams if stream.closed), None)
            if victim is None:
                return None
            victim.drop_first_block()
        return self.free.pop()


class Stream:
    """One stream of one command: whole blocks in the spool, and the last part in memory."""

    def __init__(self, spool: Spool, limit: int) -> None:
        self.size = 0
        self.truncated = False
        self.closed = False
        self._spool = spool
        self._limit = limit
        self._start = 0  # The offset of the first block that is still held.
        self._delivered = 0
        self._blocks: list[int] = []
        self._tail = bytearray()

    def append(self, data: bytes) -> None:
        while data and not self.truncated:
            if self.size == self._limit or (len(self._tail) == BLOCK and not self._flush()):
                self.truncated = True
                return
            room = min(BLOCK - len(self._tail), self._limit - self.size, len(data))
            self._tail += data[:room]
            self.size += room
            data = data[room:]

    def close(self) -> None:
        if len(self._tail) > _KEPT_IN_MEMORY:
            self._flush()
        self.closed = True

    def lost(self, offset: int) -> bool:
        """Whether the bytes at `offset` have made room for others."""
        return offset < self._start

    def read(self, offset: int, most: int) -> tuple[bytes, int]:
        """Bytes from `offset`, or from the oldest that are still held; and the offset after them."""
        offset = max(offset, self._start)
        end = min(self.size, offset + most)
        pieces = []
        while offset < end:
            index, within = divmod(offset - self._start, BLOCK)
            count = min(BLOCK - within, end - offset)
            if index < len(self._blocks):
                pieces.append(os.pread(self._spool.file, count, self._blocks[index] + within))
            else:
                pieces.append(bytes(self._tail[within : within + count]))
            offset += count
        if pieces:
            self._delivered = max(self._delivered, offset)
        return b"".join(pieces), offset

    def first_block_was_read(self) -> bool:
        return self._delivered >= min(self._start + BLOCK, self.size)

    def drop_first_block(self) -> None:
        self._spool.free.append(self._blocks.pop(0))
        self._start = min(self._start + BLOCK, self.size)
        if not self._blocks:
            del self._spool.streams[self]

    def discard(self) -> None:
        while self._blocks:
            self.drop_first_block()
        self._start = self.size
        self._tail = bytearray()

    def _flush(self) -> bool:
        if (block := self._spool.allocate()) is None:
            return False
        try:
            written = os.pwrite(self._spool.file, self._tail, block)
        except OSError:
            written = 0
        if written < len(self._tail):
            self._spool.free.append(block)
            return False
        self._blocks.append(block)
        self._spool.streams[self] = None
        self._tail = bytearray()
        return True
