"""Finds out who presents a credential for a port. Whether their visit may go on is for `visits` to say."""

from dataclasses import dataclass, replace
from datetime import timedelta

from django.utils import timezone

from appliance.access.authentication import digest
from appliance.errors import Forbidden
from appliance.ports import links, names
from appliance.ports.models import Link, LinkSession, TrafficToken
from appliance.store.transactions import write_lock

SESSION_LIFE = timedelta(hours=12)
DEAD_LINK = "this link has expired, was revoked or is not this port's; ask the sandbox's owner for a new one"


@dataclass(frozen=True)
class Visitor:
    """Somebody with a credential for one port. They go by the rights of the sandbox's owner."""

    sandbox: str
    port: int
    owner: int
    token_id: str  # The API token behind the credential, if there is one.
    link: str = ""
    session: int | None = None


def by_traffic_token(sandbox_id: str, port: int, text: str) -> Visitor:
    names.check_port(port)
    tokens = TrafficToken.objects.filter(digest=digest(text), sandbox__id=sandbox_id)
    if found := tokens.values_list("sandbox__owner", "token_id").first():
        return Visitor(sandbox_id, port, found[0] or 0, found[1])
    raise Forbidden("the traffic token is not this sandbox's, or was given to a role without the permission ports.open")


def by_cookie(sandbox_id: str, port: int, secret: str) -> Visitor:
    """Find a visitor by the cookie that `exchange` gave them."""
    return _by_secret(sandbox_id, port, secret, ticket=False)


def exchange(sandbox_id: str, port: int, key: str) -> str:
    """Return the cookie's value for a link's key, or for a ticket, which is then spent."""
    visitor = _by_secret(sandbox_id, port, key, ticket=True)
    if visitor.session is None:
        return key
    secret, unspent = links.new_secret(), LinkSession.objects.filter(pk=visitor.session, is_ticket=True)
    with write_lock():
        if not unspent.update(digest=digest(secret), is_ticket=False, expires_at=timezone.now() + SESSION_LIFE):
            raise Forbidden(DEAD_LINK)
    return secret


def _by_secret(sandbox_id: str, port: int, secret: str, ticket: bool) -> Visitor:
    now = timezone.now()
    live = Link.objects.filter(sandbox__id=sandbox_id, port=port, expires_at__gt=now)
    sessions = LinkSession.objects.filter(digest=digest(secret), is_ticket=ticket, expires_at__gt=now)
    session = sessions.first()
    chosen = live.filter(id=session.link_id) if session else live.filter(digest=digest(secret), signed_in=False)
    if not (found := chosen.values_list("sandbox__owner", "token_id", "id").first()):
        raise Forbidden(DEAD_LINK)
    visitor = Visitor(sandbox_id, port, found[0] or 0, found[1], found[2])
    return replace(visitor, session=session.pk) if session else visitor
