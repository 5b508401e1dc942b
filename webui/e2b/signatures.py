"""Checks the signed URLs of `download_url` and `upload_url`.

The SDKs make one by themselves, from a sandbox's access token. It allows one operation on one path, in the name of the
API key behind that token, and so ends with that key.
"""

import base64
import hashlib
import time
from collections.abc import Callable, Iterator
from itertools import islice

from django.db.models import F, Q
from django.http import HttpRequest
from django.utils import timezone
from django.utils.crypto import constant_time_compare

from appliance import schemas
from appliance.access import concurrency
from appliance.access.callers import Caller
from appliance.access.models import Token
from appliance.errors import Unauthenticated
from appliance.sandboxes import specs
from appliance.sandboxes.models import Kind, Sandbox
from appliance.sandboxes.states import UNFINISHED
from webui.api import reading
from webui.e2b import access

MOST_TRIED = 2000  # Anybody can ask for this work, which takes some 20 µs for each.
_OPERATIONS = {"GET": "read", "POST": "write"}
_QUERY = {
    "path": {"type": "string", "maxLength": specs.PATH["maxLength"], "default": ""},
    "username": schemas.STRING,
    "signature": schemas.STRING,
    "signature_expiration": schemas.integer(0, schemas.LARGEST_NUMBER),
}


def by_signature(request: HttpRequest, sandbox_id: str) -> tuple[Caller, str]:
    """Return the caller and the sandbox. `sandbox_id` is empty if the URL's host names none."""
    if request.path != "/files" or request.method not in _OPERATIONS:
        raise Unauthenticated("a signature serves only to download or upload a file")
    query, user = reading.query(request.GET, _QUERY), access.guest_user(request) or ""
    if ":" in user:  # The signed parts are joined by colons, so a part of a path could otherwise pass for the user.
        raise Unauthenticated("a signed URL cannot name a user with a colon")
    expiry = query.get("signature_expiration")
    begun = hashlib.sha256(f"{query['path']}:{_OPERATIONS[request.method]}:{user}:".encode())

    def fits(access_token: str) -> bool:
        digest = begun.copy()
        digest.update((access_token if expiry is None else f"{access_token}:{expiry}").encode())
        return constant_time_compare(query["signature"], "v1_" + base64.b64encode(digest.digest()).decode().rstrip("="))

    sandbox_id, token_id = _signer(sandbox_id, fits)
    if expiry is not None and expiry < time.time():
        raise Unauthenticated("signature is already expired")
    return access.admit(request, token_id), sandbox_id


def _signer(sandbox_id: str, fits: Callable[[str], bool]) -> tuple[str, str]:
    concurrency.enter("")  # The search is a stranger's until it has found a key.
    for id, token_id in islice(_candidates(sandbox_id), MOST_TRIED):
        if fits(access.token_for(token_id, id)):
            return id, token_id
    raise Unauthenticated("the signature is wrong, or its sandbox or its API key has ended")


def _candidates(sandbox_id: str) -> Iterator[tuple[str, str]]:
    """Yield pairs of a sandbox and a key of its owner: first the keys that started them, and newer before older."""
    live = Sandbox.objects.filter(kind=Kind.SANDBOX, state__in=UNFINISHED, **({"id": sandbox_id} if sandbox_id else {}))
    found = list(live.order_by("-state_since").values_list("id", "token_id", "owner")[:MOST_TRIED])
    yield from ((id, token_id) for id, token_id, _ in found)
    active = Token.objects.filter(Q(expires_at=None) | Q(expires_at__gt=timezone.now()), revoked_at=None)
    keys = active.filter(account__in=live.values("owner")).order_by(F("last_used_at").desc(nulls_last=True))
    for token_id, account in keys.values_list("id", "account")[:MOST_TRIED]:
        yield from ((id, token_id) for id, first, owner in found if owner == account and first != token_id)
