"""The gateway's private keys, and the public halves that it publishes for the other processes."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from appliance import durable
from appliance.errors import Unavailable
from appliance.gateway.certificates import PEM, new_authority, private_pem
from appliance.layout import Layout


@dataclass(frozen=True, repr=False)
class Keys:
    sealing: X25519PrivateKey
    ca_key: ec.EllipticCurvePrivateKey
    ca_certificate: x509.Certificate
    checkpoint: Ed25519PrivateKey

    @classmethod
    def load_or_create(cls, layout: Layout) -> "Keys":
        """Makes the keys that are missing, and writes the public halves: the sealing key's raw, the others as PEM."""
        sealing, _ = _load(layout.keys / "seal.key", lambda: private_pem(X25519PrivateKey.generate()))
        checkpoint, _ = _load(layout.keys / "checkpoint.key", lambda: private_pem(Ed25519PrivateKey.generate()))
        ca_key, ca_pem = _load(layout.keys / "ca.key", new_authority)
        keys = cls(sealing, ca_key, x509.load_pem_x509_certificate(ca_pem), checkpoint)
        _publish(layout.seal_public_key, keys.seal_public_key)
        _publish(layout.ca_certificate, keys.ca_certificate.public_bytes(PEM))
        spki = serialization.PublicFormat.SubjectPublicKeyInfo
        _publish(layout.checkpoint_public_key, keys.checkpoint.public_key().public_bytes(PEM, spki))
        return keys

    @property
    def seal_public_key(self) -> bytes:
        return self.sealing.public_key().public_bytes_raw()


def _load(path: Path, create: Callable[[], bytes]) -> tuple[Any, bytes]:
    if not path.exists():
        # A link never replaces a file, so of two processes that start at once both end up with the same key.
        with contextlib.suppress(FileExistsError):
            _write(path, create(), 0o600, os.link)
    pem = path.read_bytes()
    try:
        return serialization.load_pem_private_key(pem, password=None), pem
    except ValueError:
        raise Unavailable(f"the key file {path} is damaged; restore it from a backup") from None


def _publish(path: Path, content: bytes) -> None:
    if not path.exists() or path.read_bytes() != content:
        _write(path, content, 0o644, os.replace)


def _write(path: Path, content: bytes, mode: int, place: Callable[[Path, Path], None]) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".new-") as private:
        (draft := Path(private, path.name)).write_bytes(content)
        draft.chmod(mode)
        durable.sync(draft)
        place(draft, path)
    durable.sync(path.parent)
