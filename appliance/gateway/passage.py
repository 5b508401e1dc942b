"""One request's or tunnel's way out: decided, recorded, and only then dialled."""

import asyncio
from time import monotonic
from typing import TYPE_CHECKING, Any

from appliance.gateway import replies
from appliance.gateway.heads import Head
from appliance.gateway.inspection import Destination
from appliance.gateway.journal import Unwritable
from appliance.gateway.replies import Failure
from appliance.gateway.streams import Broken, Stream
from appliance.gateway.tenant import UNWRITABLE
from appliance.gateway.upstreams import Upstream
from appliance.policy import Decision, Reason, Request
from appliance.policy.decisions import refusal

if TYPE_CHECKING:
    from appliance.gateway.connection import Connection

_UNDECIDED = Decision(False)


class Passage:
    def __init__(self, connection: "Connection", to: Destination, request: Request) -> None:
        self.connection, self.tenant, self.guest = connection, connection.tenant, connection.guest
        self.to, self.request = to, request
        self.decision = _UNDECIDED
        self.upstream: Upstream | None = None
        self.event = 0  # the id of its egress.request, once it is allowed and committed
        self.sent = self.received = 0
        self.answered = False  # the guest has the start of a reply, so it can no longer be told of a failure
        self.outcome: dict[str, Any] = {}
        self._secret = ""
        self._carried: bytes | None = None
        self._failure: Failure | None = None
        self._started = monotonic()

    async def admit(self, head: Head | None = None) -> bool:
        """Decides, and commits the event if the request is allowed."""
        tenant, request = self.tenant, self.request
        decision = self.decision = tenant.decide(request, tenant.resolver.known(request.host))
        if decision.allowed and tenant.over_quota:
            decision = self.decision = refusal(Reason.LIMIT, tenant.commons.journal.quota.why)
        if decision.allowed and not decision.addresses:
            try:
                decision = tenant.decide(request, await tenant.resolver.resolve(request.host))
            except Failure as failure:
                self._failure = failure
            except asyncio.CancelledError:  # The lookup has left the host, so it must not go unrecorded.
                tenant.commons.journal.write(tenant.events.allowed(request, decision), self._abandoned).cancel()
                raise
            self.decision = decision
        if not decision.allowed:
            return False
        credentials = tenant.credentials
        if decision.secret in credentials.faults:
            self._failure = Failure("secret_unreadable", credentials.faults[decision.secret])
        self._secret = decision.secret if decision.secret in credentials.lines else ""
        guard = credentials.guard(request.host, request.port)
        removed = credentials.foreign(head, guard) if head and guard else None
        event = tenant.events.allowed(request, decision, self._secret, removed)
        try:
            self.event = await tenant.commons.journal.write(event, self._abandoned)
        except Unwritable:
            self.decision = UNWRITABLE
        return bool(self.event)

    async def refuse(self, close: bool) -> None:
        event = await self.tenant.deny(self.request, self.decision, self.connection)
        self.guest.write(replies.denied(self.request, self.decision, self.tenant.grant.profile_name, event, close))
        await self.guest.drain()
        await self.tenant.turns.pause()  # A folded denial waited for nothing, and thousands may be pipelined.

    async def connect(self, reuse: bool, repeatable: bool = False) -> Upstream:
        """`repeatable` says that the request can be sent again if a reused connection fails. Raises Failure."""
        if self._failure:
            raise self._failure
        pool, addresses = self.tenant.pool, self.decision.addresses
        upstream = pool.take(self.to, addresses, repeatable) if reuse else None
        self.upstream = upstream or await pool.open(self.to, addresses, self.tenant.commons.trust)
        return self.upstream

    def credential(self) -> bytes | None:
        """The header to add, with the secret's value as it is now."""
        self._carried = self.tenant.credentials.lines.get(self._secret)
        return self._carried

    def objection(self) -> Decision | None:
        """Why this, allowed before, is not allowed as policy now stands."""
        if not self.decision.allowed:
            return None
        used = (self.upstream.address,) if self.upstream else self.decision.addresses
        now = self.tenant.decide(self.request, used)
        if not now.allowed:
            return now
        if not set(used) <= set(now.addresses):
            return refusal(Reason.FORBIDDEN_ADDRESS, "the address that it was sent to is no longer allowed")
        current = self.tenant.credentials.lines.get(self._secret)
        # A reply may finish after a rotation. A WebSocket could go on acting with the old value for ever.
        outdated = self.outcome.get("status") == 101 and current != self._carried
        if self._secret and (now.secret != self._secret or not current or outdated):
            return refusal(Reason.NOT_ALLOWED, "the secret that it carried was withdrawn")
        return None

    def fail(self, failure: Failure) -> bool:
        """Notes the failure for the result. Whether the guest could still be told of it."""
        self.outcome.update(error=failure.code, why=failure.why)
        if self.answered or not (self.event or failure.denial):
            return False
        self.guest.write(replies.failed(self.request, failure, self.tenant.grant.profile_name, self.event))
        self.outcome["status"], self.answered = failure.status, True
        self.guest.finish()
        return True

    def conclude(self) -> None:
        """Closes the upstream unless it went back to the pool, and records the result."""
        if self.upstream:
            self.upstream.close()
            self.upstream = None
        if self.event:
            detail = self.outcome
            detail["bytes_sent"], detail["bytes_received"] = self.sent, self.received
            detail["duration_ms"] = round((monotonic() - self._started) * 1000)
            self.tenant.commons.journal.note(self.tenant.events.result(self.event, self.request, detail))
            self.event = 0

    async def splice(self, upstream: Upstream) -> None:
        """Passes bytes both ways, unread, until both sides have finished."""
        outward = asyncio.ensure_future(self._pump(self.guest, upstream))
        try:
            await self._pump(upstream, self.guest)
            if not upstream.lost:
                await outward
        finally:
            outward.cancel()

    async def _pump(self, source: Stream, sink: Stream) -> None:
        outward = source is self.guest
        try:
            while data := await source.read():
                sink.write(data)
                if outward:
                    self.sent += len(data)
                else:
                    self.received += len(data)
                del data  # A peer that does not read can keep this waiting for long.
                await sink.drain()
            await sink.flush()
            sink.finish()
        except Broken as broken:
            if not outward:
                raise
            if broken.stream is source:
                self.connection.cut(Failure("guest_closed", "the guest closed the connection"))

    def _abandoned(self, event: int) -> None:
        self.event = event
        self.conclude()
