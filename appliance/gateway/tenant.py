"""All that the gateway holds for one VM, and what it holds for all of them."""

import ssl
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from appliance.gateway.certificates import Mint
from appliance.gateway.contract import Grant
from appliance.gateway.credentials import Credentials
from appliance.gateway.denials import Denials
from appliance.gateway.events import Events
from appliance.gateway.fairness import Allowance, Turns
from appliance.gateway.journal import Journal, Unwritable
from appliance.gateway.limits import Limits
from appliance.gateway.replies import Failure
from appliance.gateway.resolver import Lookup, Resolver
from appliance.gateway.upstreams import Dial, Pool
from appliance.policy import Decision, Reason, Request, Site, decide
from appliance.policy.decisions import refusal

if TYPE_CHECKING:
    from appliance.gateway.connection import Connection

MINTING = 64, 20  # A certificate costs far more than a request: a sandbox gets so many at once, and so many a second.
_LONG_PATH = 512  # Reading a longer one in every way can take milliseconds.
_REMEMBERED = 1000
UNWRITABLE = refusal(Reason.UNAVAILABLE, "the audit trail cannot be written")
_UNREADABLE = refusal(Reason.UNAVAILABLE, "the gateway cannot read its policy")
_TRIPPED = refusal(Reason.LIMIT, "this sandbox set off its profile's tripwire (stop_after_denials)")


@dataclass
class Commons:
    limits: Limits
    journal: Journal
    mint: Mint
    lookup: Lookup
    dial: Dial
    site: Site = field(default_factory=Site)
    trust: ssl.SSLContext = field(default_factory=lambda: ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    readable: bool = False  # the policy in hand is current
    denied_before: dict[str, set[tuple[str, int]]] = field(default_factory=dict)  # by sandbox

    def remember_denials(self, tenant: "Tenant") -> None:
        """A paused sandbox comes back as another VM, perhaps before its latest denials have been stored."""
        if tenant.denials.destinations and not tenant.grant.task:
            self.denied_before[tenant.grant.sandbox] = tenant.denials.destinations
            if len(self.denied_before) > _REMEMBERED:
                del self.denied_before[next(iter(self.denied_before))]


class Tenant:
    def __init__(self, commons: Commons, grant: Grant, credentials: Credentials) -> None:
        self.commons, self.grant, self.credentials = commons, grant, credentials
        self.events = Events(grant)
        self.connections: set[Connection] = set()
        self.turns = Turns()
        self.minting = Allowance(*MINTING)
        self.resolver = Resolver(commons.lookup, commons.limits)
        self.pool = Pool(commons.dial, self.turns, commons.limits)
        self.denials = Denials(commons.journal, commons.limits)
        self.denials.destinations = commons.denied_before.pop(grant.sandbox, set()) | grant.denied
        self.tripped = False
        self._check_tripwire(None)  # The gateway may have stopped between the last denial and the sandbox's end.

    @property
    def over_quota(self) -> bool:
        """Whether its owner has added all that it may to the audit trail for now."""
        return self.commons.journal.quota.exceeded(self.grant.owner)

    def decide(self, request: Request, addresses: Sequence[str] | None = None) -> Decision:
        commons, grant = self.commons, self.grant
        if not commons.readable:
            return _UNREADABLE
        began = time.thread_time() if len(request.path) > _LONG_PATH else None
        decision = decide(grant.profile, request, commons.site, self.credentials.bindings, grant.narrowing, addresses)
        if began is not None:
            self.turns.sit_out(4 * (time.thread_time() - began))
        if decision.allowed and self.tripped:
            return _TRIPPED
        return UNWRITABLE if decision.allowed and commons.journal.broken else decision

    async def deny(self, request: Request, decision: Decision, by: "Connection") -> int | None:
        """Records a denial, and gives the id of its event if it has one of its own."""
        written = self.denials.record(self.events.denied(request, decision), wait=True)
        self._count(request, decision, by)
        try:
            return await written if written else None
        except Unwritable:
            return None

    def note_denial(self, request: Request, decision: Decision, counts: bool = True) -> None:
        """Records a denial that nobody is left to be told of. `counts` says whether the tripwire sees it."""
        self.denials.record(self.events.denied(request, decision), wait=False)
        if counts:
            self._count(request, decision, None)

    def update(self, grant: Grant, credentials: Credentials) -> None:
        self.grant, self.credentials, self.events = grant, credentials, Events(grant)

    def review(self, spare: "Connection | None" = None, distrusted: bool = False) -> None:
        """Closes whatever is no longer allowed. With `distrusted`, a CA that may have vouched for it is gone."""
        self.pool.prune(everything=True)
        for connection in list(self.connections):
            if connection is not spare:
                connection.review(distrusted)

    def cut(self, why: str) -> None:
        self.pool.prune(everything=True)
        for connection in list(self.connections):
            connection.cut(Failure("closed", why))

    def _count(self, request: Request, decision: Decision, by: "Connection | None") -> None:
        if self.grant.stop_after_denials and not self.tripped:
            self.denials.count(self.grant.sandbox, request, decision)
            self._check_tripwire(by)

    def _check_tripwire(self, by: "Connection | None") -> None:
        most = self.grant.stop_after_denials
        if most and len(self.denials.destinations) >= most:
            self.tripped = True
            self.denials.flush()
            denied = "a destination was" if most == 1 else f"{most} distinct destinations were"
            why = f'{denied} denied (stop_after_denials of "{self.grant.profile_name}")'
            self.commons.journal.trip(self.grant.sandbox, why)
            self.review(spare=by)
