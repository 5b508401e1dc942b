"""Reads the value of an `mtls` secret: a certificate, its chain and its key, as PEM."""

import re
from datetime import UTC, datetime

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key

from appliance.errors import Invalid

_KEY = re.compile(r"-----BEGIN [A-Z ]{0,40}PRIVATE KEY-----")
_LEAST_RSA_BITS = 2048  # OpenSSL presents no smaller one.


def normalised(text: str) -> bytes:
    """Return the key, its certificate and then the rest of the chain, in whatever order and layout they were given."""
    pem = "\n".join(line.strip() for line in text.splitlines()).encode()
    if (keys := len(_KEY.findall(text))) != 1:
        cause = f"has {keys} private keys" if keys else "has no private key"
        raise _refusal(f"{cause}; give the PEM text of the certificate and of its key, one after the other")
    try:
        # OpenSSL's own check of an RSA key takes up to seconds, and the key is only written out again here.
        key = load_pem_private_key(pem, password=None, unsafe_skip_rsa_key_validation=True)
    except TypeError:
        raise _refusal("has a key that is protected by a password; remove that with `openssl pkey -in KEY`") from None
    except (ValueError, UnsupportedAlgorithm):
        raise _refusal("has a private key that cannot be read") from None
    try:
        chain = x509.load_pem_x509_certificates(pem)
        leaf = next((one for one in chain if one.public_key() == key.public_key()), None)
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise _refusal("has no certificate that can be read; give it with the key, as PEM text") from None
    if leaf is None:
        raise _refusal("has a key that does not match its certificate")
    if isinstance(key, rsa.RSAPrivateKey) and key.key_size < _LEAST_RSA_BITS:
        raise _refusal(f"has an RSA key of {key.key_size} bits; TLS needs at least {_LEAST_RSA_BITS}")
    ordered = b"".join(one.public_bytes(Encoding.PEM) for one in dict.fromkeys([leaf, *chain]))
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()) + ordered


def leaf_of(pem: bytes) -> x509.Certificate:
    """Return the certificate of a normalised value."""
    return x509.load_pem_x509_certificate(pem)


def why_not_valid(leaf: x509.Certificate) -> str:
    """Say how the certificate is outside its dates now, or return an empty string."""
    now = datetime.now(UTC)
    if now > leaf.not_valid_after_utc:
        return f"expired on {leaf.not_valid_after_utc:%Y-%m-%d at %H:%M} UTC"
    if now < leaf.not_valid_before_utc:
        return f"is not valid before {leaf.not_valid_before_utc:%Y-%m-%d at %H:%M} UTC"
    return ""


def _refusal(cause: str) -> Invalid:
    return Invalid(f"the value {cause}", field="value")
