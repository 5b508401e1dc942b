"""Encrypts authenticators' keys under a key that only the web process reads, so the database alone gives no codes."""

import base64
import secrets
import threading

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from django.conf import settings

from appliance.durable import write_whole
from appliance.errors import Conflict

PREFIX = "sealed:"
_NONCE_BYTES = 12
_creating = threading.Lock()


def seal(key: bytes, account_id: int) -> str:
    """Return text that opens only for this account. For a key of 20 bytes it fits django-otp's column."""
    path = settings.LAYOUT.authenticator_key
    with _creating:
        if not path.exists():
            # A migration runs as root, and the web process must be able to read what it makes.
            write_whole(path, secrets.token_hex(32), owner=path.parent.stat().st_uid)
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return PREFIX + base64.b64encode(nonce + _cipher().encrypt(nonce, key, b"%d" % account_id)).decode()


def unseal(text: str, account_id: int) -> bytes:
    try:
        sealed = base64.b64decode(text.removeprefix(PREFIX))
        return _cipher().decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], b"%d" % account_id)
    except (OSError, ValueError, InvalidTag):
        raise Conflict(
            "the appliance cannot open your authenticator's key; use a recovery code, or ask an admin to reset your "
            "sign-in"
        ) from None


def _cipher() -> AESGCM:
    return AESGCM(bytes.fromhex(settings.LAYOUT.authenticator_key.read_text()))
