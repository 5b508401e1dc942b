"""Root's commands touch the database as its owner: other users write that folder, and could point root at any file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from appliance.layout import Layout


def leave_root(layout: Layout) -> None:
    if os.geteuid() == 0 and (folder := layout.database.parent.stat()).st_uid:
        os.setegid(folder.st_gid)
        os.seteuid(folder.st_uid)


@contextmanager
def as_database_owner(layout: Layout) -> Iterator[None]:
    """Act as the database's owner inside the block."""
    user = os.geteuid()
    leave_root(layout)
    try:
        yield
    finally:
        os.seteuid(user)


@contextmanager
def as_root() -> Iterator[None]:
    """Act as root again inside the block, undoing `leave_root`."""
    user = os.geteuid()
    os.seteuid(os.getuid())
    try:
        yield
    finally:
        os.seteuid(user)
