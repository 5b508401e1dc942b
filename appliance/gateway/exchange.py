"""Forwards one allowed HTTP request, and streams the reply back."""

import asyncio
import re

from appliance.gateway import ranges, rewriting
from appliance.gateway.bodies import LAST_CHUNK, Body, Chunked, Sized, UntilClose, chunk, response_body
from appliance.gateway.credentials import Guard
from appliance.gateway.heads import Malformed, Oversized, RequestHead, ResponseHead
from appliance.gateway.inspection import wants_websocket
from appliance.gateway.masking import Masker
from appliance.gateway.passage import Passage
from appliance.gateway.replies import Failure
from appliance.gateway.streams import Broken
from appliance.gateway.upstream_heads import ReplyReader
from appliance.gateway.upstreams import Upstream, refused_certificate

_REPEATABLE = frozenset({"GET", "HEAD", "OPTIONS", "PUT", "DELETE"})
_EXPECT_BODIES = frozenset({"POST", "PUT", "PATCH"})
_NO_REQUEST_LINE = re.compile(rb"[A-Za-z_-]*[!-,./0-9:-@\[-^`{-~]")  # No method starts so; JSON and forms do.
_PAUSE = 0.1  # seconds of silence after which the gateway stops waiting for the bytes that usually follow at once
_RANGE_HEADERS = frozenset(ranges.HEADERS)


class Exchange:
    def __init__(self, passage: Passage, head: RequestHead, target: bytes, body: Body, payload: bytes) -> None:
        """`payload` is as much of the body as came with the head."""
        self._passage, self._head, self._target, self._body, self._payload = passage, head, target, body, payload
        self._guard: Guard | None = None
        self._ranged: ranges.RangeRequest | None = None
        self._upload: asyncio.Future[None] | None = None
        self._has_body = bool(payload) or not body.done or isinstance(body, Chunked)
        self._websocket = self._single_use = not self._has_body and wants_websocket(head)

    async def run(self) -> bool:
        """Whether the guest's connection can take another request. Raises Failure."""
        passage = self._passage
        try:
            if self._has_body:
                self._single_use = await self._could_pass_for_a_request()
            repeatable = self._body.done and self._head.method in _REPEATABLE
            upstream = await passage.connect(reuse=True, repeatable=repeatable)
            data = await self._send(upstream)
            if not data and repeatable and upstream.reused:  # The upstream closed it just as it was reused.
                upstream.close()
                upstream = await passage.connect(reuse=False)
                data = await self._send(upstream)
            return await self._answer(upstream, data)
        except Broken as broken:
            if broken.stream is passage.guest:
                raise
            raise self._cut_short() from None
        except (Malformed, Oversized) as error:
            raise Failure("bad_reply", f"its reply is not valid HTTP/1.1: {error}") from None
        finally:
            if self._upload:
                self._upload.cancel()

    async def _could_pass_for_a_request(self) -> bool:
        """A lax server leaves a body unread, and then reads it as the next request, or as the start of one."""
        if self._head.method not in _EXPECT_BODIES:
            return True
        if isinstance(self._body, Chunked):  # It starts with a size that the gateway writes.
            return False
        if not self._payload and b"expect" not in self._head.values:
            self._payload, rest = self._body.feed(await self._passage.guest.read_within(_PAUSE) or b"")
            self._passage.guest.unread(rest)
        return not _NO_REQUEST_LINE.match(self._payload)

    async def _send(self, upstream: Upstream) -> bytes:
        """Sends the request, and gives the first bytes of the reply."""
        passage, to = self._passage, self._passage.to
        self._guard = guard = passage.tenant.credentials.guard(to.host, to.port)
        asked = self._head
        self._ranged = None
        if guard and not _RANGE_HEADERS.isdisjoint(asked.values) and guard.mask.needles:
            asked = RequestHead(asked.raw)  # A second try must start from what the guest sent.
            self._ranged = ranges.RangeRequest(asked, guard.mask)
        head = rewriting.for_upstream(
            asked, self._target, to.host_header, guard, passage.credential(), self._websocket, self._single_use
        )
        passage.sent = len(self._payload)
        try:
            upstream.write(head + self._framed(self._payload))
            if not self._body.done:
                self._upload = asyncio.ensure_future(self._send_rest(upstream))
            return await upstream.read()
        except Broken:
            return b""

    def _framed(self, payload: bytes) -> bytes:
        if isinstance(self._body, Chunked):
            return chunk(payload) + (LAST_CHUNK if self._body.done else b"")
        return payload

    async def _send_rest(self, upstream: Upstream) -> None:
        """Runs beside the reply: an upstream may answer before it has read everything."""
        passage, guest = self._passage, self._passage.guest
        try:
            while not self._body.done:
                await upstream.drain()
                if not (data := await guest.read()):
                    raise Broken(guest)
                payload, rest = self._body.feed(data)
                guest.unread(rest)
                passage.sent += len(payload)
                upstream.write(self._framed(payload))
                del data, payload  # An upstream that does not read can keep this waiting for long.
                if rest and not self._body.done:
                    await passage.tenant.turns.pause()
        except Broken as broken:
            if broken.stream is guest:
                passage.connection.cut(Failure("guest_closed", "the guest did not finish its request"))
        except Malformed as error:
            request = passage.request._replace(malformed=str(error))
            denial = passage.tenant.decide(request)
            passage.tenant.note_denial(request, denial)
            passage.connection.cut(Failure("malformed", f"the request's body was refused: {error}", denial))

    async def _answer(self, upstream: Upstream, data: bytes) -> bool:
        passage, guest = self._passage, self._passage.guest
        while True:
            reader = ReplyReader()
            while not (parts := reader.feed(data)):
                if not (data := await upstream.read()):
                    raise self._cut_short()
            reply, data = parts
            body = response_body(reply, self._head.method)
            if reply.status >= 200:
                return await self._stream(upstream, reply, body, data)
            if reply.status == 101 and not (self._websocket and reply.tokens(b"upgrade") == [b"websocket"]):
                raise Failure("bad_reply", "it switched to a protocol that was not asked for")
            if self._head.modern:
                guest.write(rewriting.for_guest(reply, body, self._guard, chunked=False, close=False))
            if reply.status == 101:
                passage.outcome["status"], passage.answered = 101, True
                upstream.unread(data)
                await passage.splice(upstream)
                return False
            await guest.drain()
            await passage.tenant.turns.pause()

    async def _stream(self, upstream: Upstream, reply: ResponseHead, body: Body, data: bytes) -> bool:
        passage, guest, guard = self._passage, self._passage.guest, self._guard
        masker = Masker(guard.mask) if guard and guard.mask.needles else None
        if masker and rewriting.is_encoded(reply, body):
            raise Failure("uncheckable_reply", "its reply is compressed, so it cannot be checked for the secret")
        framing = body
        if self._ranged:
            masker, framing = self._ranged.answer(reply, body)
        # Without a length, only chunks let the client tell a whole body from a short one.
        chunked = self._head.modern and not isinstance(framing, Sized)
        again = self._head.keeps_alive and self._body.done
        pending = rewriting.for_guest(reply, framing, guard, chunked, close=not again)
        passage.outcome["status"] = reply.status
        while True:
            payload, data = body.feed(data)
            passage.received += len(payload)
            if masker:
                payload = masker.feed(payload, last=body.done)
                if masker.found:
                    passage.outcome["masked"] = True
            if chunked:
                payload = chunk(payload) + (LAST_CHUNK if body.done else b"")
            if pending or payload:
                guest.write(pending + payload)
                pending, payload, passage.answered = b"", b"", True
            if body.done:
                break
            await guest.drain()
            if data:
                await passage.tenant.turns.pause()
            elif not (data := await self._read_on(upstream, masker, chunked)):
                if not isinstance(body, UntilClose):
                    raise self._cut_short()
                body.done = True
        unread = self._has_body and reply.status >= 300  # Servers often refuse or redirect before they read a body.
        if again and reply.keeps_alive and not (data or unread or self._single_use or upstream.ended):
            passage.upstream = None
            passage.tenant.pool.keep(passage.to, upstream)
        return again

    async def _read_on(self, upstream: Upstream, masker: Masker | None, chunked: bool) -> bytes:
        if masker and masker.holding:
            if (data := await upstream.read_within(_PAUSE)) is not None:
                return data
            if released := masker.release():
                self._passage.guest.write(chunk(released) if chunked else released)
        return await upstream.read()

    def _cut_short(self) -> Failure:
        if self._passage.upstream and (refusal := refused_certificate(self._passage.upstream)):
            return refusal
        when = "in the middle of its reply" if self._passage.answered else "without a reply"
        return Failure("upstream_closed", f"it closed the connection {when}")
