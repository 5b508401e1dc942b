"""A company's CA, for the certificates of test servers."""

import ipaddress
import ssl
import tempfile
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from appliance.gateway.certificates import PEM, private_pem
from appliance.policy.hosts import is_address


class Authority:
    def __init__(self, name="Example Corp Root CA"):
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name(name)
        signs_certificates = x509.KeyUsage(*[False] * 5, True, True, False, False)
        extensions = [(x509.BasicConstraints(True, None), True), (signs_certificates, True)]
        self.pem = self._sign(self._name, self._key, 30, extensions).decode()

    def issue(self, *names, days=30):
        """A key and its certificate, as one PEM. With negative `days` it has expired."""
        key = ec.generate_private_key(ec.SECP256R1())
        listed = [x509.IPAddress(ipaddress.ip_address(n)) if is_address(n) else x509.DNSName(n) for n in names]
        return private_pem(key) + self._sign(_name(names[0]), key, days, [(x509.SubjectAlternativeName(listed), False)])

    def context(self, *names, days=30):
        """A server's TLS context for these names."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(self.issue(*names, days=days))
            context.load_cert_chain(file.name)
        return context

    def _sign(self, subject, key, days, extensions):
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), x509.random_serial_number()
        ).not_valid_before(now - timedelta(days=60))
        builder = builder.not_valid_after(now + timedelta(days=days))
        for extension, critical in [
            *extensions,
            (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
            (x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False),
        ]:
            builder = builder.add_extension(extension, critical)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(PEM)


def _name(text):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])
