"""The frame in which every page runs: who is asking, what they may open, and how a refusal is shown."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django.contrib import messages
from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse, HttpResponseBase, HttpResponseNotAllowed
from django.shortcuts import redirect, render
from django_htmx.middleware import HtmxDetails

from appliance import schemas
from appliance.access import authentication
from appliance.access.callers import Caller
from appliance.errors import Forbidden, Problem
from webui.api.problems import as_problem
from webui.console import gate, navigation, resubmission

View = Callable[..., HttpResponseBase]
READ = ("GET", "HEAD")
FORM = (*READ, "POST")
WRITE = ("POST",)

_HEADINGS = {
    400: "That cannot be done as asked",
    403: "Your role does not permit this",
    404: "There is nothing here",
    409: "That cannot be done just now",
    413: "That is too large",
    429: "Too much at once",
    503: "The appliance is not ready",
}


class Request(HttpRequest):
    """The type of a request that has passed `page`. It is only for annotations."""

    caller: Caller
    htmx: HtmxDetails


def page(*permissions: str, methods: tuple[str, ...] = READ, stage: str = "") -> Callable[[View], View]:
    """Limit a view to signed-in users with one of `permissions`, if any are named. See `gate` for `stage`."""

    def decorate(view: View) -> View:
        @functools.wraps(view)
        def run(request: Request, **arguments: Any) -> HttpResponseBase:
            try:
                if elsewhere := gate.detour(request, stage):
                    return elsewhere
                request.caller = gate.caller_of(request)
                authentication.admit_session(request.caller)
                if request.method not in methods:
                    return HttpResponseNotAllowed(methods)
                if permissions:
                    request.caller.require(*permissions)
                schemas.check_storable([arguments, dict(request.GET.lists())])
                return resubmission.once(request, lambda: view(request, **arguments))
            except Exception as error:
                return _refuse(request, as_problem(error), framed=not stage)
            finally:
                if hasattr(request, "caller"):
                    gate.keep_alive(request)

        return run

    return decorate


def show(request: Request, template: str, status: int = 200, /, **context: Any) -> HttpResponse:
    caller = request.caller
    frame = {} if request.htmx else navigation.frame(caller)
    section = request.path.split("/")[2] or "overview"
    context = {"me": caller.account, "section": section, **navigation.abilities(caller), **frame, **context}
    return render(request, f"console/{template}.html", context, status=status)


def show_once(request: Request, template: str, onward: str, /, **context: Any) -> HttpResponse:
    """Answer a form with a new credential. Nothing keeps it, so sending the form again only leads to `onward`."""
    response = show(request, template, onward=onward, **context)
    response.onward = onward  # type: ignore[attr-defined]
    return response


def done(request: HttpRequest, message: str, route: str, *arguments: Any) -> HttpResponse:
    messages.success(request, message)
    return redirect(f"console:{route}", *arguments)


def note_refusal(request: Request, problem: Problem) -> None:
    if isinstance(problem, Forbidden):
        with suppress(DatabaseError):
            request.caller.record_refusal(problem, f"{request.method} {request.path}")


def _refuse(request: Request, problem: Problem, framed: bool) -> HttpResponse:
    known = hasattr(request, "caller")
    if known:
        note_refusal(request, problem)
    if request.htmx or request.headers.get("X-Requested-With"):
        return HttpResponse(str(problem), status=problem.status, content_type="text/plain; charset=utf-8")
    context: dict[str, Any] = {"heading": _HEADINGS.get(problem.status, "Something went wrong"), "why": str(problem)}
    if known and framed:
        with suppress(DatabaseError):
            return show(request, "problem", problem.status, layout="console/base.html", **context)
    return render(request, "console/problem.html", {"layout": "console/plain.html", **context}, status=problem.status)


def stale_form(request: HttpRequest, reason: str = "") -> HttpResponse:
    """Render the page for a failed CSRF check."""
    context = {
        "layout": "console/plain.html",
        "heading": "Nothing was changed",
        "why": "The form has expired or came from another site. Go back, reload the page and try again",
    }
    return render(request, "console/problem.html", context, status=403)
