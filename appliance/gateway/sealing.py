"""Seals a secret's value with HPKE, so that only the gateway can open it, and only for the same destinations."""

import hashlib
import json
from collections.abc import Iterable

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from appliance.errors import Invalid
from appliance.policy import bind, check_value

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


def seal(public_key: bytes, name: str, auth: str, send_to: Iterable[str], value: str | bytes) -> bytes:
    """`public_key` is the content of `Layout.seal_public_key`. Raises Invalid for a value that cannot be sent."""
    recipient = X25519PublicKey.from_public_bytes(public_key)
    return _SUITE.encrypt(check_value(value, auth), recipient, info=terms(name, auth, send_to))


def unseal(private_key: X25519PrivateKey, name: str, auth: str, send_to: Iterable[str], sealed: bytes) -> bytes:
    try:
        value = _SUITE.decrypt(sealed, private_key, info=terms(name, auth, send_to))
    except (InvalidTag, ValueError):
        raise Invalid(f'the value of the secret "{name}" was sealed for other settings or keys; set it again') from None
    return check_value(value, auth)


def terms(name: str, auth: str, send_to: Iterable[str]) -> bytes:
    """A digest of what a value is sealed with, whatever the spelling and order. A change voids the value."""
    binding = bind(name, auth, send_to)
    canonical = ["fumehood secret 1", name, str(binding.auth), sorted(rule.text for rule in binding.send_to)]
    return hashlib.sha256(json.dumps(canonical).encode()).digest()
