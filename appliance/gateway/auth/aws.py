"""`auth: aws:ACCESS_KEY_ID`: signs each request with Signature Version 4.

botocore has a signer too, but it would bring every service's model into the gateway for these forty lines. The tests
hold the two against each other.
"""

import asyncio
import hashlib
import hmac
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from urllib.parse import quote, unquote_to_bytes

from appliance.gateway.auth.base import Authenticator, Outgoing, Proof
from appliance.gateway.protocol.heads import header_key
from appliance.policy import Auth, Request

_CONTENT_HASH = b"x-amz-content-sha256"
_UNSIGNED = b"UNSIGNED-PAYLOAD"
_HASH = re.compile(rb"[0-9a-f]{64}")
_ALSO_SIGNED = (b"content-type", b"content-md5")
_HASHED_AT_ONCE = 256 * 1024
_S3 = ("s3", "s3-outposts", "s3-object-lambda", "s3express")


class Aws(Authenticator):
    replaced = frozenset({b"x-amz-date", b"x-amz-security-token", _CONTENT_HASH})

    async def prove(self, outgoing: Outgoing) -> Proof:
        claimed = next((_value(line) for line in outgoing.lines if _key(line) == _CONTENT_HASH), b"")
        stamp = datetime.now(UTC).strftime("%Y%m%dT%H%M%SZ").encode()
        payload_hash, own = await self._payload_hash(outgoing, claimed), [b"X-Amz-Date: " + stamp]
        if claimed or self.auth.service in _S3:
            own.append(b"X-Amz-Content-SHA256: " + payload_hash)
        theirs = [line for line in outgoing.lines if _key(line) not in self.replaced and _is_signed(line)]
        lines = [b"Host: " + outgoing.host_header, *theirs, *own]
        header = authorization(self.auth, self.value, outgoing.request, lines, payload_hash, stamp)
        return Proof((*own, b"Authorization: " + header), header[-64:])

    async def _payload_hash(self, outgoing: Outgoing, claimed: bytes) -> bytes:
        """The server checks a hash that the client claims, so a body that has one streams, as every S3 body does."""
        if _HASH.fullmatch(claimed) or claimed in (_UNSIGNED, b"STREAMING-UNSIGNED-PAYLOAD-TRAILER"):
            return claimed
        if outgoing.has_body and self.auth.service in _S3:
            return _UNSIGNED
        body = await outgoing.read_body()
        return await asyncio.to_thread(_sha256, body) if len(body) > _HASHED_AT_ONCE else _sha256(body)


def authorization(
    auth: Auth, secret_key: bytes, request: Request, lines: Iterable[bytes], payload_hash: bytes, stamp: bytes
) -> bytes:
    """Return the value of the Authorization header that signs these header lines at the time `stamp`."""
    values: dict[bytes, list[bytes]] = {}
    for line in lines:
        values.setdefault(line.partition(b":")[0].lower(), []).append(_value(line))
    names = b";".join(sorted(values))
    headers = b"".join(b"%b:%b\n" % (name, b",".join(values[name])) for name in sorted(values))
    path, query = _path(request.path, auth.service), _query(request.query)
    canonical = b"\n".join([request.method.encode(), path.encode(), query.encode(), headers, names, payload_hash])

    steps, key = [stamp[:8], auth.region.encode(), auth.service.encode(), b"aws4_request"], b"AWS4" + secret_key
    for step in steps:
        key = hmac.digest(key, step, "sha256")
    scope = b"/".join(steps)
    signature = hmac.digest(key, b"\n".join([b"AWS4-HMAC-SHA256", stamp, scope, _sha256(canonical)]), "sha256")
    parts = auth.argument.encode(), scope, names, signature.hex().encode()
    return b"AWS4-HMAC-SHA256 Credential=%b/%b, SignedHeaders=%b, Signature=%b" % parts


def _path(path: str, service: str) -> str:
    if service in _S3:
        return quote(unquote_to_bytes(path))
    # Every other service removes empty and dot segments, and escapes the path a second time.
    kept: list[str] = []
    for segment in path.split("/"):
        if segment == "..":
            del kept[-1:]
        elif segment not in ("", "."):
            kept.append(segment)
    return quote("/" + "/".join(kept) + "/" * bool(kept and path.endswith("/")))


def _query(query: str) -> str:
    pairs = [pair.replace("+", " ").partition("=")[::2] for pair in query.split("&") if pair]
    escaped = sorted([quote(unquote_to_bytes(part), safe="") for part in pair] for pair in pairs)
    return "&".join(map("=".join, escaped))


def _is_signed(line: bytes) -> bool:
    name = line.partition(b":")[0].lower()
    return name.startswith(b"x-amz-") or name in _ALSO_SIGNED


def _key(line: bytes) -> bytes:
    return header_key(line.partition(b":")[0])


def _value(line: bytes) -> bytes:
    return b" ".join(line.partition(b":")[2].split())


def _sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()
