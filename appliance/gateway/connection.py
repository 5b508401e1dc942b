"""Serves one stream from a guest: CONNECT, then a tunnel, or TLS and any number of requests."""

import asyncio
import contextlib
import logging
import re
import socket
import ssl

from appliance.gateway import hello, replies
from appliance.gateway.bodies import Body, request_body
from appliance.gateway.exchange import Exchange
from appliance.gateway.heads import HeadReader, Malformed, Oversized, RequestHead, could_be_http
from appliance.gateway.inspection import Destination, inspect, parse_connect, server_name
from appliance.gateway.passage import Passage
from appliance.gateway.replies import Failure
from appliance.gateway.streams import Broken, Stream
from appliance.gateway.tenant import Tenant
from appliance.policy import Reason, Request

log = logging.getLogger(__name__)

_MAX_CONNECT = 4096
_SEND_BUFFER = 256 * 1024  # The kernel doubles it. The largest read from an upstream then goes out in one write.
_PARTING_SECONDS = 30  # for a guest that has stopped sending, or that is still sending a request that was refused
_NOWHERE = Destination("tcp", "", 0, b"")
_ONLY_H2 = "the client offers only HTTP/2 (h2) or another protocol, not HTTP/1.1; gRPC needs a tcp:// rule"
# OpenSSL's clients send their alert before they start to encrypt, so it can also arrive as a record that is corrupt.
_ABOUT_THE_CERTIFICATE = re.compile("UNKNOWN_CA|CERTIFICATE|DECRYPT")
_DISTRUSTED = (
    "the client may not trust the appliance's CA: have it use the system's CA bundle in place of a file of its own,"
    " or give it a tcp:// rule"
)


class Connection:
    def __init__(self, tenant: Tenant, sock: socket.socket, limit: str = "") -> None:
        """With `limit`, it is served only to be told that it exceeds that limit."""
        self.tenant, self.limit = tenant, limit
        self.guest = Stream(tenant.turns)
        self._limits = tenant.commons.limits
        self._to = _NOWHERE
        self._mismatch = ""
        self._passage: Passage | None = None  # the current one, or else the latest
        self._cut: Failure | None = None
        self._sock: socket.socket | None = sock
        self.task = asyncio.ensure_future(self._run())
        self.task.add_done_callback(self._release)
        tenant.connections.add(self)

    def cut(self, cause: Failure) -> None:
        if not self._cut:
            self._cut = cause
            self.task.cancel()

    def review(self, distrusted: bool) -> None:
        if distrusted and self._to.scheme == "https":
            self.cut(Failure("revoked", "a trusted CA was removed, so the upstream must be verified again"))
        if self._passage and (objection := self._passage.objection()):
            self.cut(Failure("revoked", f"it is no longer allowed: {objection.why}", objection))

    def check_idle(self, now: float) -> None:
        upstream = self._passage.upstream if self._passage else None
        touched = max(self.guest.touched, upstream.touched) if upstream else self.guest.touched
        seconds = self._limits.idle_seconds
        if self.limit or (self.guest.ended and self._to.scheme != "tcp"):
            seconds = min(seconds, _PARTING_SECONDS)
        if now - touched > seconds:
            self.cut(Failure("timeout", f"it timed out: nothing was sent or received for {seconds:g} seconds"))

    async def _run(self) -> None:
        try:
            sock, self._sock = self._sock, None
            assert sock
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
            await self.tenant.turns.loop.connect_accepted_socket(lambda: self.guest, sock)
            self.guest.on_lost = lambda: self.cut(Failure("guest_closed", "the guest closed the connection"))
            await self._serve()
            await self._part()
        except (Broken, OSError):
            pass
        except Exception:
            log.exception("a connection of sandbox %s failed", self.tenant.grant.sandbox)

    def _release(self, _: object) -> None:
        self.tenant.connections.discard(self)
        self.guest.close()
        self._passage = None
        if self._sock:
            self._sock.close()

    async def _part(self) -> None:
        """Closing on unread bytes resets the stream, and the client would lose the reply that explains why."""
        self.guest.finish()
        await self.guest.flush()
        async with asyncio.timeout(_PARTING_SECONDS):
            while await self.guest.read():
                pass

    async def _serve(self) -> None:
        try:
            if not (raw := await self._read_head(_MAX_CONNECT)):
                return
            host, port = parse_connect(raw)
        except (Malformed, Oversized):
            why = "the stream does not begin with CONNECT and a valid HOST:PORT; addresses need their usual spelling"
            return await self._refuse(self._request(malformed=why))
        self._to = Destination.of("tcp", host, port)
        if self.tenant.grant.profile.tunnels(host, port):
            await self._carry(self._request())
        elif await self._greet():
            while await self._next_request():
                await self.guest.drain()

    async def _greet(self) -> bool:
        """Finds out what the client speaks. Even a denied one is let in, so that it can be told why."""
        _, host, port, _ = self._to
        inspected = self.tenant.grant.profile.inspects(host, port)
        self.guest.write(replies.ESTABLISHED)
        first = b""
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if inspected else self._limits.greeting_seconds):
                    first = await self.guest.read()
        finally:
            # A client that waits for the server to speak, or a port scan, wanted a tunnel.
            if not inspected and not first:
                self._note(self._request())
        self.guest.unread(first)
        if first.startswith(hello.HANDSHAKE):
            self._to = Destination.of("https", host, port)
            return await self._shake_hands()
        if first and not inspected and not could_be_http(first):
            self._note(self._request())
            return False
        self._to = Destination.of("http", host, port)
        return bool(first)

    async def _shake_hands(self) -> bool:
        mint, data = self.tenant.commons.mint, b""
        try:
            while not (greeting := hello.parse_hello(data)):
                if not (more := await self.guest.read()):
                    raise Broken(self.guest)
                data += more
            if greeting.protocols and not {b"http/1.1", b"http/1.0"}.intersection(greeting.protocols):
                self.guest.write(hello.NO_APPLICATION_PROTOCOL)
                raise Malformed(_ONLY_H2)
            name = self._to.host if greeting.server_name is None else server_name(greeting.server_name)
            if name != self._to.host:
                self._mismatch = f"its TLS server name is {name}, not the host that it connected to"
            if not mint.has(name):
                await self.tenant.minting.wait()
            self.guest.unread(data)
            return await self._offer_certificate(mint.context(name))
        except Malformed as error:
            self._note(self._request(malformed=str(error)))
        except ssl.SSLError as error:
            why = f"the TLS handshake failed ({error.reason})"
            if _ABOUT_THE_CERTIFICATE.search(error.reason or ""):
                why += f"; {_DISTRUSTED}"
            self._note(self._request(malformed="" if self._mismatch else why))
        except (Broken, asyncio.CancelledError):
            self._note_silence()
            raise
        return False

    async def _offer_certificate(self, context: ssl.SSLContext) -> bool:
        try:
            await self.guest.start_tls(context)
        except (Broken, asyncio.CancelledError):
            # Some clients send no alert when they refuse a certificate. One that was merely stopped looks the same,
            # so this does not count towards the tripwire.
            if self.guest.ended and not self._mismatch and self.tenant.grant.profile.inspects(*self._to[1:3]):
                request = self._request(malformed=f"the client hung up on seeing the certificate; {_DISTRUSTED}")
                self.tenant.note_denial(request, self.tenant.decide(request), counts=False)
            raise
        return True

    async def _next_request(self) -> bool:
        """Serves one request. False when the connection can take no other."""
        head = None
        try:
            if not (raw := await self._read_head(self._limits.header_bytes)):
                return False
            head = RequestHead(raw)
            request, target = inspect(head, self._to, self.tenant.credentials.placeholders_in(head))
            body, payload = request_body(head), b""
            if not body.done:
                payload, rest = body.feed(self.guest.take())
                self.guest.unread(rest)
        except Malformed as error:
            await self._refuse(self._request(malformed=str(error), method=head.method if head else ""))
            return False
        except Oversized as error:
            await self._refuse(self._request(malformed=str(error)), Reason.LIMIT)
            return False
        if self._mismatch or self.limit:
            request = request._replace(mismatch=self._mismatch or request.mismatch, limit=self.limit)
        return await self._carry(request, (head, target, body, payload))

    async def _read_head(self, limit: int) -> bytes:
        """Empty if the guest leaves without starting one."""
        reader, started = HeadReader(limit), False
        try:
            while data := await self.guest.read():
                started = True
                if parts := reader.feed(data):
                    self.guest.unread(parts[1])
                    return parts[0]
        finally:
            if not started and not self._passage and self._to.scheme == "https":
                self._note_silence()
        if started:
            raise Malformed("it ends before its headers do")
        return b""

    async def _carry(self, request: Request, message: tuple[RequestHead, bytes, Body, bytes] | None = None) -> bool:
        """Takes a request, or without `message` a tunnel, through policy and out."""
        passage = self._passage = Passage(self, self._to, request)
        try:
            if not await passage.admit(message[0] if message else None):
                again = bool(message and message[0].keeps_alive and message[2].done and not self.limit)
                await passage.refuse(close=not again)
                return again
            if message:
                return await Exchange(passage, *message).run()
            upstream = await passage.connect(reuse=False)
            self.guest.write(replies.ESTABLISHED)
            passage.answered = True
            await passage.splice(upstream)
        except Failure as failure:
            if not passage.fail(failure):
                await self.guest.flush()
                raise Broken(self.guest) from None
        except Broken as broken:
            side = "guest" if broken.stream is self.guest else "upstream"
            passage.outcome.update(error=f"{side}_closed", why=f"the {side} closed the connection")
            raise
        except asyncio.CancelledError:
            with contextlib.suppress(Broken):
                passage.fail(self._cut or Failure("closed", "the gateway stopped"))
            raise
        finally:
            passage.conclude()
        return False

    def _request(self, malformed: str = "", method: str = "") -> Request:
        """Stands for a request that never came, or that could not be read."""
        return Request(*self._to[:3], method=method, malformed=malformed, mismatch=self._mismatch, limit=self.limit)

    async def _refuse(self, request: Request, reason: Reason = Reason.MALFORMED) -> None:
        passage = Passage(self, self._to, request)
        passage.decision = self.tenant.decide(request)
        if passage.decision.reason == Reason.MALFORMED:
            passage.decision = passage.decision._replace(reason=reason.value)
        await passage.refuse(close=True)

    def _note(self, request: Request) -> None:
        if not (decision := self.tenant.decide(request)).allowed:
            self.tenant.note_denial(request, decision)

    def _note_silence(self) -> None:
        """A client may open a connection that it never uses, but not to a place that it has no rule for."""
        if self._mismatch or not self.tenant.grant.profile.inspects(self._to.host, self._to.port):
            self._note(self._request())
