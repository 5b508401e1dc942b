"""Writes configuration files into the accounts' homes, for programs that look nowhere else."""

import contextlib
import os

from .accounts import Account
from .additions import Additions


def write(additions: Additions, path: str, content: bytes, accounts: list[Account]) -> list[str]:
    """Writes `path`, which starts with ~/, for each account, and returns where. What is new belongs to the account."""
    written = []
    for account in {account.home: account for account in reversed(accounts)}.values():
        if os.path.isdir(account.home):
            steps = path.split("/")[1:]
            places = [os.path.join(account.home, *steps[: n + 1]) for n in range(len(steps))]
            new = [place for place in places if not os.path.lexists(place)]
            with contextlib.suppress(OSError):  # A home that can hold nothing must not keep the sandbox from starting.
                additions.write(places[-1], content)
                written.append(places[-1])
                for place in new:
                    os.lchown(place, account.uid, account.gid)
    return written
