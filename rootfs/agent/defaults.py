"""What commands and file calls get when they do not say: a user, a working directory and an environment."""

import os
import re

from . import accounts
from .accounts import Account
from .logins import PATH_COPY
from .wire import Refusal

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_ESCAPED_BYTE = re.compile(rb"\\x([89a-f][0-9a-f])")


class Defaults:
    def __init__(self) -> None:
        self.user = ""
        self.cwd = ""
        self.env: dict[str, str] = {}
        self.trust_env: dict[str, str] = {}

    def account(self, user: str | None) -> Account:
        return accounts.find(user or self.user or accounts.DEFAULT_USER)

    def environment(self, account: Account, terminal: bool, own: dict[str, str]) -> dict[str, str]:
        plain = {"PATH": _PATH, "LANG": "C.UTF-8", "HOME": account.home, "SHELL": account.shell}
        plain |= {"USER": account.name, "LOGNAME": account.name} | ({"TERM": "xterm-256color"} if terminal else {})
        chosen = self.trust_env | self.env | own
        return plain | chosen | ({PATH_COPY: chosen["PATH"]} if "PATH" in chosen else {})

    def resolve(self, path: str, account: Account) -> str:
        """The absolute form of a caller's path."""
        try:
            encoded = path.encode()
        except UnicodeEncodeError:
            encoded = b""
        if not encoded or b"\0" in encoded:
            raise Refusal("invalid", "a path must be valid text, not empty and without NUL characters")
        if path == "~" or path.startswith("~/"):
            path = account.home + path[1:]
        path = "/" + os.path.normpath(os.path.join("/", self.cwd or account.home, path)).lstrip("/")
        if "\\x" in path and not os.path.lexists(path):
            # Listings spell out the bytes that are not UTF-8, and such a name must lead back to its file.
            raw = os.fsdecode(_ESCAPED_BYTE.sub(lambda match: bytes([int(match[1], 16)]), path.encode()))
            return raw if os.path.lexists(raw) else path
        return path
