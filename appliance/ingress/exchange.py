"""Carries one HTTP request to a guest and its reply back, as they come, and then a WebSocket if that was agreed."""

import asyncio

import h11

from appliance.errors import Invalid, Problem
from appliance.ingress import heads
from appliance.ingress.visit import Stream, Visit, first_of

HEAD_BYTES = 64 << 10
_MOST_INTERIM_REPLIES = 10


class BadReply(Problem):
    status, code = 502, "bad_reply"


class VisitorLeft(ConnectionError):
    pass


def connection(role: type[h11.CLIENT] | type[h11.SERVER]) -> h11.Connection:
    return h11.Connection(role, max_incomplete_event_size=HEAD_BYTES)


async def next_event(http: h11.Connection, stream: Stream) -> object:
    await asyncio.sleep(0)  # A peer that sends a byte in each chunk must not hold up the others.
    while (event := http.next_event()) is h11.NEED_DATA:
        http.receive_data(await stream.read())
    return event


class Exchange:
    def __init__(self, visit: Visit, front: h11.Connection, request: h11.Request) -> None:
        self._visit, self._request = visit, request
        self._front, self._back = front, connection(h11.CLIENT)

    async def run(self) -> None:
        visit = self._visit
        await visit.to_guest(self._back.send(heads.for_guest(self._request, visit.visitor.port)))
        if self._front.they_are_waiting_for_100_continue:
            await visit.client.write(self._front.send(h11.InformationalResponse(status_code=100, headers=[])))
        if await first_of(self._pass_reply(), self._pass_body()):
            await visit.pipe(self._front.trailing_data[0], self._back.trailing_data[0])

    async def _pass_body(self) -> None:
        """Pass the request's body on, and then raise when the visitor leaves."""
        visit = self._visit
        try:
            while isinstance(event := await next_event(self._front, visit.client), h11.Data):
                await visit.to_guest(self._back.send(event))
        except h11.RemoteProtocolError:
            raise Invalid("the request's body broke off") from None
        await visit.to_guest(self._back.send(h11.EndOfMessage()))
        while len(self._front.trailing_data[0]) <= HEAD_BYTES and (early := await visit.client.read()):
            self._front.receive_data(early)
        raise VisitorLeft

    async def _pass_reply(self) -> bool:
        """Pass the reply on, and return whether it began a WebSocket."""
        visit, port = self._visit, self._visit.visitor.port
        try:
            reply = await self._reply_head()
            visit.status, headers = reply.status_code, heads.for_visitor(reply, self._request, port)
            head = type(reply)(status_code=reply.status_code, reason=reply.reason, headers=headers)
            await visit.to_visitor(self._front.send(head))
            if reply.status_code == 101:
                return True
            while isinstance(event := await next_event(self._back, visit.guest), h11.Data):
                await visit.to_visitor(self._front.send(event))
            await visit.to_visitor(self._front.send(h11.EndOfMessage()))
        except h11.ProtocolError:
            raise BadReply(
                f"port {port} gave no whole HTTP reply; for other protocols use `fumehood sandbox forward`"
            ) from None
        return False

    async def _reply_head(self) -> h11.Response | h11.InformationalResponse:
        for _ in range(_MOST_INTERIM_REPLIES):
            event = await next_event(self._back, self._visit.guest)
            if isinstance(event, h11.Response):
                return event
            if isinstance(event, h11.InformationalResponse) and event.status_code == 101:
                return event
        raise h11.RemoteProtocolError("too many interim replies")
