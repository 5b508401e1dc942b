"""Says who is calling: by the API key on the control plane, and by a sandbox's access token inside one.

An access token is only a signed pointer to the API key that asked for it. It works for one sandbox, shares that key's
rate limit, and stops working when the key does.
"""

import base64

from django.core.signing import BadSignature, Signer
from django.http import HttpRequest

from appliance.access import authentication
from appliance.access.callers import Caller
from appliance.access.models import Token
from appliance.errors import Invalid, Unauthenticated
from appliance.ports import names, traffic
from webui.api import reading
from webui.e2b.errors import Unsupported

_OWN_PORTS = ("", str(names.AGENT_PORT), str(names.INTERPRETER_PORT))


def by_key(request: HttpRequest) -> Caller:
    if not (key := request.headers.get("X-API-Key")):
        raise Unauthenticated("no API key: set E2B_API_KEY to an agent's token")
    return authentication.authenticate(key, reading.source(request.META))


def _signer(sandbox_id: str) -> Signer:
    return Signer(salt=f"e2b-access-token:{sandbox_id}", sep=".")


def access_token(caller: Caller, sandbox_id: str) -> str:
    return token_for(caller.token_id, sandbox_id)


def token_for(token_id: str, sandbox_id: str) -> str:
    return _signer(sandbox_id).sign(token_id)


def addressed(request: HttpRequest) -> str:
    """Return the id of the sandbox that the headers or the host name address."""
    host = names.LABEL.fullmatch(request.META.get("HTTP_HOST", "").partition(".")[0])
    if (request.headers.get("E2b-Sandbox-Port") or (host["port"] if host else "")) not in _OWN_PORTS:
        where = "use get_host" if names.domain() else "it has no sandbox domain, so use `fumehood sandbox forward`"
        raise Unsupported("reaching a port of a sandbox at this address", where)
    return request.headers.get("E2b-Sandbox-Id") or (host["sandbox"] if host else "")


def by_access_token(request: HttpRequest) -> tuple[Caller, str]:
    """The caller, and the id of the sandbox that it addresses."""
    sandbox_id = addressed(request)
    try:
        token_id = _signer(sandbox_id).unsign(request.headers.get("X-Access-Token", ""))
    except BadSignature:
        raise Unauthenticated("the access token is missing, or is not this sandbox's; connect again") from None
    return admit(request, token_id), sandbox_id


def by_traffic_token(request: HttpRequest) -> tuple[Caller, str]:
    """The same for the code interpreter's calls on contexts, with which the SDKs send only the traffic token.

    Owners hand that token to programs that are to reach a port, so it must not be enough to run code.
    """
    sandbox_id = addressed(request)
    if not (token_id := traffic.api_token_id(request.headers.get(names.TOKEN_HEADER, ""), sandbox_id)):
        raise Unauthenticated("the traffic token is missing, or is not this sandbox's; connect again")
    return admit(request, token_id), sandbox_id


def admit(request: HttpRequest, token_id: str) -> Caller:
    token = Token.objects.select_related("account__role").filter(id=token_id).first()
    return authentication.admit(token, reading.source(request.META))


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
