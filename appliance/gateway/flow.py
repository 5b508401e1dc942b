"""One request's or tunnel's way through the gateway. `Flow.run` lists the stages, and each is a method below it."""

import asyncio
import contextlib
from time import monotonic

from appliance.gateway.context import UNWRITABLE, GuestConnection, SandboxContext
from appliance.gateway.credentials import Credential
from appliance.gateway.events import Result
from appliance.gateway.forwarding import Exchange, splice
from appliance.gateway.journal import Unwritable
from appliance.gateway.protocol import replies
from appliance.gateway.protocol.heads import HeadReader, Malformed, Oversized, RequestHead
from appliance.gateway.protocol.inspection import Destination, inspect
from appliance.gateway.protocol.replies import Failure
from appliance.gateway.streams import Broken
from appliance.gateway.upstreams import Upstream, cut_short
from appliance.policy import Decision, Reason, Request
from appliance.policy.decisions import refusal

_UNDECIDED = Decision(False)


class Flow:
    def __init__(self, sandbox: SandboxContext, connection: GuestConnection, to: Destination, request: Request) -> None:
        """`request` holds what is known before any HTTP is read, which for a tunnel is everything."""
        self._sandbox, self._connection, self._guest = sandbox, connection, connection.guest
        self._to, self._request, self._result = to, request, Result()
        self.upstream: Upstream | None = None
        self._decision, self._oversized = _UNDECIDED, False
        self._unresolved: Failure | None = None  # It is reported once the request has been recorded.
        self._event = 0  # the id of its egress.request, once it is allowed and committed
        self._secret = ""  # the name of the secret that the event lists
        self._header: bytes | None = None  # that secret's header, as it was sent

    async def run(self) -> bool:
        """Serves the request, and returns whether the guest's connection can take another."""
        try:
            exchange = None if self._to.scheme == "tcp" else await self._read()
            self._started = monotonic()
            await self._decide()
            if not (self._decision.allowed and await self._record(exchange)):
                return await self._deny(exchange)
            credential = await self._get_credential()
            upstream = await self._connect(exchange)
            return await (self._forward(exchange, upstream, credential) if exchange else self._tunnel(upstream))
        except Failure as failure:
            if not self._fail(failure):
                await self._guest.flush()
                raise Broken(self._guest) from None
            return False
        except Broken as broken:
            side = "guest" if broken.stream is self._guest else "upstream"
            self._result.note(error=f"{side}_closed", why=f"the {side} closed the connection")
            raise
        except asyncio.CancelledError:
            with contextlib.suppress(Broken):
                self._fail(self._connection.cause or Failure("closed", "the gateway stopped"))
            raise
        finally:
            self._finish(self._event)

    async def _read(self) -> Exchange | None:
        """Reads all that the decision needs. A request that cannot be read has no exchange, and will be denied."""
        known, head = self._request, None
        try:
            head = RequestHead(await self._guest.read_head(HeadReader(self._sandbox.limits.header_bytes)))
            request, target = inspect(head, self._to, self._sandbox.credentials.placeholders_in(head))
            exchange = Exchange(self._guest, self._to.host_header, head, target, self._result)
        except (Malformed, Oversized) as error:
            self._oversized = isinstance(error, Oversized)
            self._request = known._replace(malformed=str(error), method=head.method if head else "")
            return None
        if known.mismatch or known.limit:
            request = request._replace(mismatch=known.mismatch or request.mismatch, limit=known.limit)
        self._request = request
        return exchange

    async def _decide(self) -> None:
        """Asks the rules, then the limits, and only then resolves the name and has its addresses checked."""
        sandbox, request = self._sandbox, self._request
        decision = sandbox.decide(request, sandbox.resolver.known(request.host))
        if self._oversized and decision.reason == Reason.MALFORMED:
            decision = decision._replace(reason=Reason.LIMIT.value)
        if decision.allowed and sandbox.over_quota:
            decision = refusal(Reason.LIMIT, sandbox.journal.quota.why)
        self._decision = decision
        if decision.allowed and not decision.addresses:
            try:
                self._decision = sandbox.decide(request, await sandbox.resolver.resolve(request.host))
            except Failure as failure:
                self._unresolved = failure
            except asyncio.CancelledError:  # The lookup has left the host, so it must not go unrecorded.
                sandbox.journal.write(sandbox.events.allowed(request, decision), self._finish).cancel()
                raise

    async def _record(self, exchange: Exchange | None) -> bool:
        """Commits the event of an allowed request. If that fails, the request is denied after all."""
        sandbox, request, credentials = self._sandbox, self._request, self._sandbox.credentials
        self._secret = self._decision.secret if self._decision.secret in credentials.lines else ""
        removed = credentials.foreign(exchange.head, request.host, request.port) if exchange else ()
        event = sandbox.events.allowed(request, self._decision, self._secret, removed)
        try:
            self._event = await sandbox.journal.write(event, self._finish)
        except Unwritable:
            self._decision = UNWRITABLE
        return bool(self._event)

    async def _deny(self, exchange: Exchange | None) -> bool:
        sandbox, request = self._sandbox, self._request
        again = bool(exchange and exchange.head.keeps_alive and exchange.body.done and not request.limit)
        event, written = None, sandbox.record_denial(request, self._decision, self._connection)
        with contextlib.suppress(Unwritable):
            event = await written if written else None
        self._guest.write(replies.denied(request, self._decision, sandbox.grant.profile_name, event, close=not again))
        await self._guest.drain()
        await sandbox.scheduler.pause()  # A folded denial waited for nothing, and thousands may be pipelined.
        return again

    async def _get_credential(self) -> Credential:
        """Returns what to add to the request and to hide in its reply. Raises Failure."""
        credentials = self._credentials = self._sandbox.credentials
        if self._decision.secret in credentials.faults:
            raise Failure("secret_unreadable", credentials.faults[self._decision.secret])
        return credentials.get(self._secret, self._to.host, self._to.port)

    async def _connect(self, exchange: Exchange | None = None) -> Upstream:
        """Takes an idle connection that suits `exchange`, or else opens one. Raises Failure."""
        if self._unresolved:
            raise self._unresolved
        pool, addresses, trust = self._sandbox.pool, self._decision.addresses, self._sandbox.shared.policy.trust
        if exchange and exchange.has_body:
            await exchange.check_body_start()  # It may wait, and a connection would grow stale meanwhile.
        idle = pool.take((self._to, trust), addresses, exchange.repeatable) if exchange else None
        self.upstream = idle or await pool.open(self._to, addresses, trust)
        return self.upstream

    async def _forward(self, exchange: Exchange, upstream: Upstream, credential: Credential) -> bool:
        """Sends the request, and streams the reply to the guest."""
        try:
            while True:
                if self._credentials is not self._sandbox.credentials:  # The secrets changed while it connected.
                    credential = await self._get_credential()
                self._header = credential.header
                if reply := await exchange.send(upstream, credential, self._interrupt):
                    break
                upstream.close()  # The upstream closed it just as it was reused.
                upstream = await self._connect()
            reusable = await exchange.relay(upstream, reply, self._interrupt)
        except Broken as broken:
            if broken.stream is self._guest:
                raise
            raise cut_short(upstream, self._result.replying) from None
        except (Malformed, Oversized) as error:
            raise Failure("bad_reply", f"its reply is not valid HTTP/1.1: {error}") from None
        finally:
            exchange.close()
        if reusable:
            self.upstream = None
            self._sandbox.pool.keep(upstream)
        return exchange.reads_on

    async def _tunnel(self, upstream: Upstream) -> bool:
        self._guest.write(replies.ESTABLISHED)
        self._result.begin_reply()
        await splice(self._guest, upstream, self._result, self._interrupt)
        return False

    def _finish(self, event: int) -> None:
        """Closes the upstream unless it went back to the pool, and records the result of the request with that id."""
        if self.upstream:
            self.upstream.close()
            self.upstream = None
        if event:
            detail = self._result.detail(monotonic() - self._started)
            self._sandbox.journal.note(self._sandbox.events.result(event, self._request, detail))

    # What can end a flow between its stages.

    def objection(self) -> Decision | None:
        """Says why this request, which was allowed, is not allowed as policy now stands."""
        if not self._decision.allowed:
            return None
        used = (self.upstream.address,) if self.upstream else self._decision.addresses
        now = self._sandbox.decide(self._request, used)
        if not now.allowed:
            return now
        if not set(used) <= set(now.addresses):
            return refusal(Reason.FORBIDDEN_ADDRESS, "the address that it was sent to is no longer allowed")
        current = self._sandbox.credentials.lines.get(self._secret)
        # A reply may finish after a rotation. A WebSocket could go on acting with the old value for ever.
        outdated = self._result.status == 101 and current != self._header
        if self._secret and (now.secret != self._secret or not current or outdated):
            return refusal(Reason.NOT_ALLOWED, "the secret that it carried was withdrawn")
        return None

    def _interrupt(self, error: Failure | Malformed) -> None:
        """Ends the flow from the task that sends the guest's bytes."""
        if isinstance(error, Malformed):
            request = self._request._replace(malformed=str(error))
            self._sandbox.record_denial(request, denial := self._sandbox.decide(request))
            error = Failure("malformed", f"the request's body was refused: {error}", denial)
        self._connection.cut(error)

    def _fail(self, failure: Failure) -> bool:
        """Notes the failure for the result, and returns whether the guest could still be told of it."""
        self._result.note(error=failure.code, why=failure.why)
        if self._result.replying or not (self._event or failure.denial):
            return False
        self._guest.write(replies.failed(self._request, failure, self._sandbox.grant.profile_name, self._event))
        self._result.begin_reply(failure.status)
        self._guest.finish()
        return True
