"""Says who is calling: by the API key on the control plane, and by a sandbox's access token inside one.

An access token is only a signed pointer to the API key that asked for it. It works for one sandbox, shares that key's
rate limit, and stops working when the key does.
"""

import base64
import re

from django.core.signing import BadSignature, Signer
from django.http import HttpRequest

from appliance.access import authentication
from appliance.access.callers import Caller
from appliance.access.models import Token
from appliance.errors import Invalid, Unauthenticated
from webui.api import reading
from webui.e2b.errors import Unsupported

AGENT_PORT = "49983"  # What the SDKs address when they mean the sandbox itself.
_SANDBOX_HOST = re.compile(r"([0-9]{1,5})-([0-9a-f]{20})\.")


def by_key(request: HttpRequest) -> Caller:
    if not (key := request.headers.get("X-API-Key")):
        raise Unauthenticated("no API key: set E2B_API_KEY to an agent's token")
    return authentication.authenticate(key, reading.source(request.META))


def _signer(sandbox_id: str) -> Signer:
    return Signer(salt=f"e2b-access-token:{sandbox_id}", sep=".")


def access_token(caller: Caller, sandbox_id: str) -> str:
    return _signer(sandbox_id).sign(caller.token_id)


def by_access_token(request: HttpRequest) -> tuple[Caller, str]:
    """The caller, and the id of the sandbox that it addresses."""
    host = _SANDBOX_HOST.match(request.META.get("HTTP_HOST", ""))
    sandbox_id = request.headers.get("E2b-Sandbox-Id") or (host[2] if host else "")
    if (request.headers.get("E2b-Sandbox-Port") or (host[1] if host else AGENT_PORT)) != AGENT_PORT:
        raise Unsupported("reaching a port of a sandbox (get_host)", "a sandbox accepts no connections")
    if "signature" in request.GET:
        raise Unsupported("signed URLs (download_url, upload_url)", "use files.read and files.write")
    try:
        token_id = _signer(sandbox_id).unsign(request.headers.get("X-Access-Token", ""))
    except BadSignature:
        raise Unauthenticated("the access token is missing, or is not this sandbox's; connect again") from None
    token = Token.objects.select_related("account__role").filter(id=token_id).first()
    return authentication.admit(token, reading.source(request.META)), sandbox_id


def guest_user(request: HttpRequest) -> str | None:
    """The user of the image that the call is for. It is a choice, not a credential."""
    name = request.GET.get("username", "")
    scheme, _, encoded = request.headers.get("Authorization", "").partition(" ")
    if not name and scheme.lower() == "basic":
        try:
            name = base64.b64decode(encoded, validate=True).decode().partition(":")[0]
        except ValueError:
            raise Invalid("the Authorization header does not name a user") from None
    if len(name) > 64 or not name.isprintable():
        raise Invalid("a user's name has at most 64 printable characters")
    return name or None
