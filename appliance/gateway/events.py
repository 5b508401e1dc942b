"""Builds a sandbox's audit events. They hold no bodies, no header values and no query values. Pure."""

from typing import Any

from appliance.gateway.contract import Event, Grant
from appliance.policy import Decision, Reason, Request

_MAX_NAMES = 32
_MAX_NAME = 64
_WARNINGS = (Reason.HOST_MISMATCH, Reason.SECRET_MISDIRECTED, Reason.UNCLEAR_PATH, Reason.FORBIDDEN_ADDRESS)


class Events:
    def __init__(self, grant: Grant) -> None:
        self._who = {"actor": grant.owner, "sandbox": grant.sandbox, "task": grant.task or ""}
        token = "" if grant.token_id is None else str(grant.token_id)
        self._request = {"kind": "egress.request", **self._who, "token": token, "profile": grant.profile_name}

    def allowed(
        self, request: Request, decision: Decision, secret: str = "", removed: list[str] | None = None
    ) -> Event:
        """`removed` names the headers in which the guest sent credentials of its own."""
        event = self._describe(request, "allowed", decision)
        if secret:
            event["secrets"] = [secret]
        if removed:
            event["severity"] = "warning"
            event.setdefault("detail", {}).update(why="the guest's own credentials were removed", removed=removed)
        if request.scheme == "tcp":
            event["detail"] = {"uninspected": True}
        return event

    def denied(self, request: Request, decision: Decision) -> Event:
        event = self._describe(request, "denied", decision)
        event.update(reason=decision.reason, muted=decision.muted, count=1)
        event.setdefault("detail", {})["why"] = decision.why
        if decision.reason in _WARNINGS:
            event["severity"] = "warning"
        return event

    def result(self, request_id: int, request: Request, detail: dict[str, Any]) -> Event:
        return {"kind": "egress.result", **self._who, "request": request_id, "host": request.host, "detail": detail}

    def _describe(self, request: Request, verdict: str, decision: Decision) -> Event:
        event = {
            **self._request,
            "verdict": verdict,
            "rule": decision.rule,
            "scheme": request.scheme,
            "host": request.host,
            "port": request.port,
            "method": request.method,
            "path": request.path,
        }
        if request.query:
            pairs = request.query.split("&", _MAX_NAMES)[:_MAX_NAMES]
            event["query"] = list(dict.fromkeys([pair.partition("=")[0][:_MAX_NAME] for pair in pairs if pair]))
        if verb := request.git:
            event["detail"] = {"git": verb}
        return event
