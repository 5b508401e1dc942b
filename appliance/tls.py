"""The TLS settings with which every part of the appliance verifies a server."""

import ssl


def client_context(*, system_roots: bool = True) -> ssl.SSLContext:
    """Return a context that verifies the chain and the name, alike on every version of Python.

    `ssl.create_default_context` is not that: from 3.13 on it refuses a CA without a key usage extension, which is what
    a plain `openssl req -x509` makes. Add a site's own CAs with `load_verify_locations`.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # A site may trust only its issuing CA.
    if system_roots:
        context.load_default_certs()
    return context
