"""Recognises a request for a task or a sandbox that was sent before under the same Idempotency-Key."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from appliance import schemas
from appliance.access.callers import Caller
from appliance.errors import Conflict
from appliance.sandboxes.models import Sandbox

HEADER = "Idempotency-Key"
KEY = {"type": "string", "maxLength": 255}


class Keyed:
    """One request with its key, which may be empty. An account's tasks and sandboxes share one set of keys."""

    def __init__(self, caller: Caller, key: str, request: Mapping[str, Any]) -> None:
        schemas.validate(key, KEY, HEADER)
        encoded = json.dumps(request, sort_keys=True).encode()
        self._owner, self._key = caller.account.pk, key
        self._hash, self._bytes = hashlib.sha256(encoded).hexdigest(), len(encoded)

    def earlier(self) -> Sandbox | None:
        """Return the work that this request made before. Ask again under the write lock, where twins meet."""
        if not self._key:
            return None
        keyed = Sandbox.objects.exclude(idempotency_key="")  # Spelled out so that the partial index serves.
        work = keyed.filter(owner=self._owner, idempotency_key=self._key).first()
        if work and work.request_hash != self._hash:
            raise Conflict(f"this {HEADER} was used for {work}, with another body", field=HEADER)
        return work

    def mark(self, work: Sandbox) -> None:
        work.idempotency_key, work.request_hash, work.request_bytes = self._key, self._hash, self._bytes
