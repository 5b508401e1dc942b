"""Requests that gunicorn refuses before Django sees them get a problem document too, instead of its HTML."""

from contextlib import suppress
from typing import Any

from gunicorn.http.errors import LimitRequestHeaders, LimitRequestLine, ParseException
from gunicorn.util import write_nonblock
from gunicorn.workers.gthread import ThreadWorker

from appliance.errors import Invalid
from webui.api import problems


class Worker(ThreadWorker):
    def handle_error(self, req: Any, client: Any, addr: Any, exc: BaseException) -> None:
        if req is not None or not isinstance(exc, ParseException):
            super().handle_error(req, client, addr, exc)
            return
        # gunicorn's own message can quote a header, and so a token.
        problem = Invalid(f"the request is not valid HTTP ({type(exc).__name__})")
        if isinstance(exc, LimitRequestLine):
            problem = Invalid(f"the address, with its query, is limited to {self.cfg.limit_request_line} bytes")
        elif isinstance(exc, LimitRequestHeaders):
            count, size = self.cfg.limit_request_fields, self.cfg.limit_request_field_size
            problem = Invalid(f"a request is limited to {count} headers of {size} bytes")
        reply = problems.respond(problem)
        reply["Connection"], reply["Content-Length"] = "close", len(reply.content)
        with suppress(OSError):
            write_nonblock(client, b"HTTP/1.1 400 Bad Request\r\n" + reply.serialize())
