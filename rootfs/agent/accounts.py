"""The image's users and groups, read from its own files: its C library may not be ours."""

import contextlib
import itertools
import os
from typing import NamedTuple

from .wire import Refusal

DEFAULT_USER = "user"
_LARGEST_TABLE = 4 << 20


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: list[int]
    home: str
    shell: str


def _rows(path: str, width: int) -> list[list[str]]:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            text = os.read(descriptor, min(os.fstat(descriptor).st_size, _LARGEST_TABLE)).decode(errors="replace")
        finally:
            os.close(descriptor)
    except OSError:
        return []
    rows = [line.split(":") for line in text.split("\n")]
    return [row for row in rows if len(row) == width and _is_id(row[2])]


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 10 and int(text) < 2**32 - 1


def _users() -> list[list[str]]:
    return [row for row in _rows("/etc/passwd", 7) if _is_id(row[3])]


def _groups() -> list[list[str]]:
    return _rows("/etc/group", 4)


def find(spec: str) -> Account:
    """The account for `name`, `uid`, `name:group` or `uid:gid`, as a container image may give it."""
    user, _, group = spec.partition(":")
    row = next((row for row in _users() if user in (row[0], row[2])), None)
    if row is None and user in ("root", "0"):
        row = ["root", "x", "0", "0", "", "/root", ""]
    elif row is None and _is_id(user):
        row = [user, "x", user, "0", "", "/", ""]
    elif row is None:
        raise Refusal("invalid", f'the sandbox has no user "{spec}"')
    groups = _groups()
    gid = next((found[2] for found in groups if found[0] == group), group) if group else row[3]
    if not _is_id(gid):
        raise Refusal("invalid", f'the sandbox has no group "{group}"')
    others = [int(found[2]) for found in groups if row[0] in found[3].split(",")]
    return Account(row[0], int(row[2]), int(gid), sorted({int(gid), *others}), row[5] or "/", row[6] or "/bin/sh")


class Names:
    """Names for the numbers that own files."""

    def __init__(self) -> None:
        self.users = {int(row[2]): row[0][:256] for row in reversed(_users())}
        self.groups = {int(row[2]): row[0][:256] for row in reversed(_groups())}


def ensure_default_user() -> None:
    """Gives an image that lacks them the accounts `root` and `user`, and a home for `user`."""
    os.makedirs("/etc", exist_ok=True)
    users, groups = _users(), _groups()
    shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    if not any(row[2] == "0" for row in users):
        _add_line("/etc/passwd", f"root:x:0:0:root:/root:{shell}")
        os.makedirs("/root", mode=0o700, exist_ok=True)
    if not any(row[2] == "0" for row in groups):
        _add_line("/etc/group", "root:x:0:")
    if not any(row[0] == DEFAULT_USER for row in users):
        taken = {int(row[2]) for row in users + groups}
        number = next(number for number in itertools.count(1000) if number not in taken)
        gid = next((row[2] for row in groups if row[0] == DEFAULT_USER), None)
        _add_line("/etc/passwd", f"{DEFAULT_USER}:x:{number}:{gid or number}::/home/{DEFAULT_USER}:{shell}")
        if gid is None:
            _add_line("/etc/group", f"{DEFAULT_USER}:x:{number}:")
        if os.path.exists("/etc/shadow"):
            _add_line("/etc/shadow", f"{DEFAULT_USER}:!:::::::")
    account = find(DEFAULT_USER)
    with contextlib.suppress(FileExistsError):
        os.makedirs(os.path.realpath(account.home))
        os.chown(account.home, account.uid, account.gid)
    with contextlib.suppress(FileExistsError):
        os.mkdir("/tmp")
        os.chmod("/tmp", 0o1777)


def _add_line(path: str, line: str) -> None:
    with open(path, "a+b") as table:
        table.seek(0)
        gap = b"" if table.read()[-1:] in (b"", b"\n") else b"\n"
        table.write(gap + line.encode() + b"\n")
