"""The appliance's certificate authority, and the certificates that it shows to guests."""

import ipaddress
import os
import secrets
import ssl
import time
from collections import OrderedDict
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from appliance.policy.hosts import is_address

PEM = serialization.Encoding.PEM

_KEPT = 512
_RENEW_AFTER = 24 * 3600


class Issuer:
    """Makes, and keeps for a day, a server context for each name that guests ask for."""

    def __init__(self, ca_key: ec.EllipticCurvePrivateKey, ca_certificate: x509.Certificate) -> None:
        self._ca_key, self._ca = ca_key, ca_certificate
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._key_pem = private_pem(self._key)
        self._contexts: OrderedDict[str, tuple[ssl.SSLContext, float]] = OrderedDict()

    def has(self, host: str) -> bool:
        return host in self._contexts

    def context(self, host: str) -> ssl.SSLContext:
        entry = self._contexts.get(host)
        if entry is None or not 0 <= time.time() - entry[1] < _RENEW_AFTER:
            entry = self._contexts[host] = self._new_context(host), time.time()
            if len(self._contexts) > _KEPT:
                self._contexts.popitem(last=False)
        self._contexts.move_to_end(host)
        return entry[0]

    def _new_context(self, host: str) -> ssl.SSLContext:
        name = x509.IPAddress(ipaddress.ip_address(host)) if is_address(host) else x509.DNSName(host)
        # A common name holds 64 characters; clients go by the alternative name.
        subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, host[-64:])])
        certificate = (
            _draft(subject, self._ca.subject, self._key, days=30)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_usage(authority=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(self._ca_key.public_key()), critical=False
            )
            .sign(self._ca_key, hashes.SHA256())
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
        context.num_tickets = 0  # Contexts are shared between sandboxes; sessions must not be.
        context.set_alpn_protocols(["http/1.1"])
        # The ssl module loads keys only from files. This one never touches a disk.
        with open(os.memfd_create("certificate"), "wb", buffering=0) as file:
            file.write(self._key_pem + certificate.public_bytes(PEM))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context


def new_authority() -> bytes:
    """A CA's key and certificate as PEM, with the extensions that strict X.509 verification demands."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"Fumehood gateway CA {secrets.token_hex(4)}")])
    certificate = (
        _draft(name, name, key, days=20 * 365)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_usage(authority=True), critical=True)
        .sign(key, hashes.SHA256())
    )
    return private_pem(key) + certificate.public_bytes(PEM)


def private_pem(key: PrivateKeyTypes) -> bytes:
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _draft(name: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, days: int) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=2))  # A guest's clock may lag.
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _usage(authority: bool) -> x509.KeyUsage:
    """Allows digital signatures, and to an authority also the signing of certificates and revocation lists."""
    return x509.KeyUsage(True, False, False, False, False, authority, authority, False, False)
