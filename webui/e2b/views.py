"""The frames around the E2B views: who may enter, by which method, and what an error looks like."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.http import HttpRequest, HttpResponseBase

from appliance.access.callers import Caller
from appliance.errors import Conflict, NotFound, Unavailable
from appliance.sandboxes import lifecycle, workspace
from appliance.sandboxes.states import State
from appliance.sandboxes.workspace import Workspace
from webui.e2b import access, errors, signatures, waking
from webui.e2b.errors import NotRunning, Unsupported

View = Callable[..., HttpResponseBase]


def control(**methods: View) -> View:
    """A control-plane route. Its handlers take the request, the caller and the route's parameters."""

    def view(request: HttpRequest, **parameters: Any) -> HttpResponseBase:
        try:
            caller = access.by_key(request)
            return _handler(request, methods)(request, caller, **parameters)
        except Exception as error:
            return errors.respond(error)

    return view


def inside(**methods: View) -> View:
    """A plain route of a sandbox. Its handlers take the request and the workspace."""

    def view(request: HttpRequest) -> HttpResponseBase:
        try:
            with working(enter(request)) as space:
                return _handler(request, methods)(request, space)
        except Exception as error:
            return errors.respond(error)

    return view


def unsupported(what: str, instead: str = "") -> View:
    def refuse(*_: object, **__: object) -> HttpResponseBase:
        raise Unsupported(what, instead)

    return control(**dict.fromkeys(("GET", "POST", "PUT", "PATCH", "DELETE"), refuse))


def _handler(request: HttpRequest, methods: dict[str, View]) -> View:
    if request.method not in methods:
        raise Unsupported(f"{request.method} {request.path[:200]}", "the `fumehood` command and the REST API do more")
    return methods[request.method]


def enter(request: HttpRequest) -> Workspace:
    if "signature" in request.GET:
        return workspace_of(*signatures.by_signature(request, access.addressed(request)))
    return workspace_of(*access.by_access_token(request))


def workspace_of(caller: Caller, sandbox_id: str) -> Workspace:
    try:
        try:
            return workspace.enter(caller, sandbox_id)
        except Conflict:
            waking.wake(caller, sandbox_id)
            return workspace.enter(caller, sandbox_id)
    except (NotFound, Conflict) as why:
        raise NotRunning(why) from None


@contextmanager
def working(space: Workspace) -> Iterator[Workspace]:
    """Keeps a sandbox that has gone from being taken for a file or a process that has."""
    try:
        with space:
            yield space
    except (NotFound, Conflict, Unavailable):
        try:
            sandbox = lifecycle.own(space.caller, space.sandbox.id, State.RUNNING)
        except (NotFound, Conflict) as why:
            raise NotRunning(why) from None
        if sandbox.ending:
            raise NotRunning(Conflict(f"sandbox {sandbox.id} is {sandbox.ending}")) from None
        raise
