"""Finds the files that a task's artifact patterns name."""

import contextlib
import fnmatch
import os
from collections.abc import Iterator

from .accounts import Names
from .defaults import Defaults
from .files import children, describe, walk
from .wire import Document, Wire, shown


def glob(
    defaults: Defaults, _: Wire, patterns: list[str], cwd: str | None, user: str | None, most: int, links: bool = False
) -> Document:
    account = defaults.account(user)
    base = defaults.resolve(cwd or ".", account)
    names = Names()
    found: dict[str, Document] = {}
    for pattern in patterns:
        start = "/" if pattern.startswith("/") else account.home if pattern.startswith("~/") else base
        segments = [segment for segment in pattern.removeprefix("~/").split("/") if segment]
        for path in _files(start, segments) if segments and "\0" not in pattern else ():
            if len(found) == most:
                break
            with contextlib.suppress(OSError):
                if links or os.path.isfile(path):
                    found[path] = describe(path, names)
    return {"base": shown(base), "entries": list(found.values())}


def _files(path: str, segments: list[str]) -> Iterator[str]:
    """Files and links. Unlike the standard library's, `**` follows no link here: a loop of them would never end."""
    if not os.path.isdir(path):
        if not segments and _is_kept(path):
            yield path
    elif not segments or segments == ["**"]:
        yield from (entry.path for entry in walk(path) if _is_kept(entry.path))
    elif segments[0] == "**":
        yield from _files(path, segments[1:])
        for entry in walk(path):
            if entry.is_dir(follow_symlinks=False):
                yield from _files(entry.path, segments[1:])
    elif os.path.lexists(literal := os.path.normpath(os.path.join(path, segments[0]))):
        yield from _files(literal, segments[1:])
    else:
        for entry in children(path):
            if not fnmatch.fnmatchcase(entry.name, segments[0]):
                continue
            if len(segments) == 1 and entry.is_symlink():
                yield entry.path
            else:
                yield from _files(entry.path, segments[1:])


def _is_kept(path: str) -> bool:
    return os.path.islink(path) or os.path.isfile(path)
