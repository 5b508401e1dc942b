"""Writes the appliance's own files into the image, and remembers how to leave them out of an export."""

import contextlib
import os

_LARGEST = 16 << 20


def read(path: str) -> bytes | None:
    """A regular file of modest size, or None."""
    if not os.path.isfile(path) or os.path.getsize(path) > _LARGEST:
        return None
    with open(path, "rb") as file:
        return file.read()


def _write(path: str, content: bytes) -> None:
    """Over the old bytes, not after truncating: a sandbox that is resumed with a full disk has no new block to give."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o644), "wb") as file:
        file.write(content)
        file.truncate()


class Additions:
    def __init__(self) -> None:
        self._written: dict[str, bytes] = {}
        self._appended: dict[str, bytes] = {}
        self._originals: dict[str, bytes | str | None] = {}  # Content, a link's target, or nothing.
        self._places: dict[str, str] = {}
        self._folders: set[str] = set()

    def write(self, path: str, content: bytes) -> None:
        """Sets a file's content. If that is as it was last time, the workload's own edits stay."""
        path = self._claim(path)
        if path not in self._originals:
            self._originals[path] = os.readlink(path) if os.path.islink(path) else read(path)
            if os.path.islink(path):
                os.unlink(path)
        if self._written.get(path) != content:
            _write(path, content)
            self._written[path] = content

    def append(self, path: str, block: bytes) -> None:
        """Adds a block to a file, in place of the one that was added before."""
        path = self._claim(os.path.realpath(path) if os.path.islink(path) else path)
        if path not in self._appended and not os.path.exists(path):
            self._originals[path] = None
        earlier = self._appended.get(path)
        if earlier == block:
            return
        if earlier:
            _write(path, (read(path) or b"").replace(earlier, b"") + block)
        else:
            with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o644), "wb") as file:
                file.write(block)
        self._appended[path] = block

    def withdraw(self, path: str) -> None:
        """Undoes `write`, unless the workload has changed the file."""
        path = self._claim(path)
        if path in self._written and read(path) == self._written[path]:
            original = self._originals.pop(path)
            del self._written[path]
            os.unlink(path)
            if isinstance(original, str):
                os.symlink(original, path)
            elif original is not None:
                _write(path, original)

    def made(self, path: str) -> bool:
        """Whether this exists only because of us."""
        if path in self._folders and os.path.isdir(path):
            return all(self.made(f"{path}/{name}") for name in os.listdir(path))
        ours = self._written.get(path, self._appended.get(path))
        return ours is not None and self._originals.get(path, b"") is None and read(path) == ours

    def former(self, path: str) -> bytes | str | None:
        """The file as it would be without us (content, or a link's target); None if it is that already."""
        if path in self._written and read(path) == self._written[path]:
            return self._originals[path]
        if (block := self._appended.get(path)) and (content := read(path)) is not None:
            # Tools that rebuild a bundle keep the certificate, but not the line break before it.
            return content.replace(block, b"").replace(block.lstrip(), b"")
        return None

    def _claim(self, path: str) -> str:
        """The path as an export will meet it, with its folder made."""
        if path not in self._places:
            folder = above = os.path.realpath(os.path.dirname(path))
            while not os.path.exists(above):
                self._folders.add(above)
                above = os.path.dirname(above)
            self._places[path] = os.path.join(folder, os.path.basename(path))
        if not os.path.isdir(folder := os.path.dirname(self._places[path])):
            with contextlib.suppress(FileExistsError):
                os.makedirs(folder)
        return self._places[path]
