"""Copies files from a build's unpacked context into the image, as a Dockerfile's COPY does."""

import contextlib
import glob
import os
import shutil
import stat

from . import accounts
from .accounts import Account
from .files import make_folders, walk
from .wire import Document, Refusal, Wire, shown


def copy(_: Wire, context: str, sources: list[str], destination: str, owner: str, mode: int | None) -> Document:
    account = accounts.find(owner)
    found = [path for source in sources for path in _matches(context, source)]
    if not found:
        raise Refusal("not_found", f"nothing in the context matches {' or '.join(map(shown, sources))}")
    into_folder = destination.endswith("/") or os.path.isdir(destination)
    if len(found) > 1 and not into_folder and not all(os.path.isdir(_followed(context, path)) for path in found):
        raise Refusal("invalid", f"{shown(destination)} must end with /, since several files are copied to it")
    destination = os.path.realpath(destination)
    for path in found:
        source = _followed(context, path)
        if os.path.isdir(source) and not os.path.islink(source):
            make_folders(destination, account)
            for entry in walk(source):
                _copy_one(entry.path, os.path.join(destination, os.path.relpath(entry.path, source)), account, mode)
        else:
            target = os.path.join(destination, os.path.basename(path)) if into_folder else destination
            make_folders(os.path.dirname(target), account)
            _copy_one(source, target, account, mode)
    return {}


def _matches(context: str, source: str) -> list[str]:
    """Return the paths that a source names. A pattern may match nothing, but a plain name must be there."""
    if os.path.lexists(os.path.join(context, source)):
        names = [source]
    elif any(sign in source for sign in "*?["):
        names = sorted(glob.glob(source.replace("[^", "[!"), root_dir=context, recursive=True, include_hidden=True))
    else:
        raise Refusal("not_found", f"{shown(source)} is not in the context, or .dockerignore leaves it out")
    paths = [os.path.normpath(os.path.join(context, name)) for name in names]
    if not all(path == context or _is_within(context, os.path.dirname(path)) for path in paths):
        raise Refusal("invalid", f"{shown(source)} leads outside the context")
    return paths


def _is_within(context: str, path: str) -> bool:
    return f"{os.path.realpath(path)}/".startswith(f"{context}/")


def _followed(context: str, path: str) -> str:
    """A link that is itself named as a source stands for its target, if the context has that."""
    return os.path.realpath(path) if _is_within(context, path) and os.path.exists(path) else path


def _copy_one(source: str, target: str, account: Account, mode: int | None) -> None:
    status = os.lstat(source)
    if stat.S_ISDIR(status.st_mode) and os.path.isdir(target):
        return  # A folder of the image keeps its owner and its mode, and a link to one stays a link.
    with contextlib.suppress(FileNotFoundError):
        os.unlink(target)
    if stat.S_ISDIR(status.st_mode):
        os.mkdir(target)
    else:
        shutil.copy2(source, target, follow_symlinks=False)
    os.lchown(target, account.uid, account.gid)
    if not stat.S_ISLNK(status.st_mode):
        os.chmod(target, stat.S_IMODE(status.st_mode) if mode is None else mode)
