"""A sandbox's secrets, unsealed: the only place where their values are held."""

import binascii
import logging
from collections.abc import Sequence
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from appliance.errors import Invalid
from appliance.gateway.contract import Secret
from appliance.gateway.protocol.heads import Head, header_key
from appliance.gateway.protocol.masking import Mask, Redaction
from appliance.gateway.sealing import unseal
from appliance.policy import bind

log = logging.getLogger(__name__)

_CREDENTIAL_HEADERS = frozenset({b"authorization", b"cookie", b"x-api-key", b"api-key", b"private-token"})
_VALUES_REMEMBERED = 3


class Credential(NamedTuple):
    """What one request carries, and what is kept out of it and its reply."""

    header: bytes | None
    redaction: Redaction | None


class Credentials:
    def __init__(self, secrets: Sequence[Secret], key: X25519PrivateKey, before: "Credentials | None" = None) -> None:
        self.bindings = tuple(bind(secret.name, secret.auth, secret.send_to) for secret in secrets)
        self.lines: dict[str, bytes] = {}  # the header to add, for each secret that has a value
        self.faults: dict[str, str] = {}  # why a value cannot be unsealed
        self._placeholders = {secret.name: secret.placeholder.encode() for secret in secrets if secret.placeholder}
        self._forms: dict[str, list[tuple[bytes, ...]]] = {}
        self._recent: dict[tuple[str, str, int], Credential] = {}
        for secret, binding in zip(secrets, self.bindings, strict=True):
            # An upstream may still echo a value that has since been rotated.
            forms = self._forms[secret.name] = list(before._forms.get(secret.name, ())) if before else []
            if not secret.sealed:
                continue
            try:
                value = unseal(key, secret.name, secret.auth, secret.send_to, secret.sealed)
            except Invalid as error:
                log.error("%s", error)
                self.faults[secret.name] = str(error)
                continue
            self.lines[secret.name] = binding.auth.header.encode() + b": " + binding.auth.header_value(value)
            forms[:] = list(dict.fromkeys([binding.auth.forms(value), *forms]))[:_VALUES_REMEMBERED]

    def get(self, name: str, host: str, port: int) -> Credential:
        """Without a `name`, the credential has no header, but still the redaction of that host and port."""
        if not (credential := self._recent.get((name, host, port))):
            if len(self._recent) >= 256:
                self._recent.clear()
            bound = [binding for binding in self.bindings if binding.is_bound_to(host, port)]
            removed = _CREDENTIAL_HEADERS | {header_key(binding.auth.header.encode()) for binding in bound}
            mask = Mask(form for binding in bound for forms in self._forms[binding.name] for form in forms)
            redaction = Redaction(removed, mask) if bound else None
            credential = self._recent[name, host, port] = Credential(self.lines.get(name), redaction)
        return credential

    def placeholders_in(self, head: Head) -> tuple[str, ...]:
        """The secrets whose placeholders are in the headers, inside Basic too."""
        if not self._placeholders:
            return ()
        text = head.raw[head.raw.find(b"\r\n", 2) :]
        if b"authorization" in head.values or b"proxy-authorization" in head.values:
            text += b"\n".join([_decode_basic(line) for key, line in head.lines if key.endswith(b"authorization")])
        return tuple([name for name, placeholder in self._placeholders.items() if text.find(placeholder) >= 0])

    def foreign(self, head: Head, host: str, port: int) -> list[str]:
        """The headers to be removed that hold something other than a placeholder."""
        if not (redaction := self.get("", host, port).redaction) or redaction.removed.isdisjoint(head.values):
            return []
        keys = {key for key, line in head.lines if key in redaction.removed and not self._is_placeholder(line)}
        return sorted(key.decode() for key in keys)

    def _is_placeholder(self, line: bytes) -> bool:
        words = line.partition(b":")[2].split()
        if len(words) > 2:
            return False
        candidates = _decode_basic(line).split(b":", 1) + words[-1:]
        return not words or any(candidate in self._placeholders.values() for candidate in candidates)


def _decode_basic(line: bytes) -> bytes:
    words = line.partition(b":")[2].split(None, 1)
    if len(words) != 2 or words[0].lower() != b"basic":
        return b""
    try:
        return binascii.a2b_base64(words[1] + b"==")
    except binascii.Error:
        return b""
