"""`auth: mtls`: a TLS context that presents the secret's certificate."""

import os
import ssl

from appliance.errors import Invalid
from appliance.gateway.auth.base import Authenticator
from appliance.gateway.protocol.replies import Failure
from appliance.policy import Binding
from appliance.policy.client_certificates import leaf_of, why_not_valid


class ClientCertificate(Authenticator):
    def __init__(self, binding: Binding, value: bytes, context: ssl.SSLContext) -> None:
        """`context` becomes its own. Idle connections are kept by context, so no other request gets one of these."""
        super().__init__(binding, value)
        self._leaf, self._context = leaf_of(value), context
        # OpenSSL reads a key only from a path, and this one is in memory alone.
        with open(os.memfd_create("certificate"), "wb", buffering=0) as file:
            file.write(value)
            try:
                context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
            except ssl.SSLError as error:
                raise Invalid(f'the certificate of the secret "{self.name}" cannot be used ({error.reason})') from None

    def context(self) -> ssl.SSLContext:
        """Raises Failure."""
        if why := why_not_valid(self._leaf):
            raise Failure("client_certificate_expired", f'the certificate of the secret "{self.name}" {why}')
        return self._context
