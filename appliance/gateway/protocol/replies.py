"""The replies that the gateway itself gives to a guest."""

from http import HTTPStatus

from appliance.logs import printable
from appliance.policy import Decision, Reason, Request
from appliance.policy.hosts import authority

ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"


class Failure(Exception):
    """An allowed request could not be completed. The text repeats nothing that an upstream sent over HTTP."""

    def __init__(self, code: str, why: str, denial: Decision | None = None) -> None:
        """With `denial`, it was policy that ended the request after all."""
        super().__init__(why)
        self.code, self.why, self.denial = code, why, denial
        self.status = _status(denial) if denial else 504 if code == "timeout" else 502


GUEST_CLOSED = Failure("guest_closed", "the guest closed the connection")


def denied(request: Request, decision: Decision, profile: str, event: int | None, close: bool) -> bytes:
    text = (
        f"Fumehood denied this request to {_place(request)}: {decision.why}.\n"
        f"Reason: {decision.reason}\nProfile: {printable(profile)}\n"
        f"Event: {event or 'see the audit trail'}\n"
    )
    return _reply(_status(decision), f"X-Fumehood-Reason: {decision.reason}", text, request.method, close)


def failed(request: Request, failure: Failure, profile: str, event: int) -> bytes:
    if failure.denial:
        return denied(request, failure.denial, profile, event, close=True)
    text = (
        f"Fumehood allowed this request to {_place(request)}, but {failure.why}.\n"
        f"Error: {failure.code}\nEvent: {event}\n"
    )
    return _reply(failure.status, f"X-Fumehood-Error: {failure.code}", text, request.method, close=True)


def _status(denial: Decision) -> int:
    return 503 if denial.reason == Reason.UNAVAILABLE else 403


def _place(request: Request) -> str:
    return f"{request.scheme}://{authority(request.host, request.port, request.scheme)}" if request.host else "no host"


def _reply(status: int, header: str, text: str, method: str, close: bool) -> bytes:
    body = text.encode()
    lines = [
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}",
        header,
        "Content-Type: text/plain; charset=utf-8",
        f"Content-Length: {len(body)}",
        "Cache-Control: no-store",
        *(["Connection: close"] if close else []),
    ]
    return "\r\n".join([*lines, "", ""]).encode() + (b"" if method == "HEAD" else body)
