"""The control plane: create, find, connect, extend, pause, fork and kill."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, timedelta
from typing import Any
from urllib.parse import parse_qsl, unquote

from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse
from django.http.request import split_domain_port
from django.utils import timezone
from django.utils.dateparse import parse_datetime

from appliance import schemas
from appliance.access.callers import Caller, guarded
from appliance.environment import host_settings
from appliance.errors import Fault, Invalid, NotFound, Problem, TooMany, Unavailable
from appliance.ports import names, traffic
from appliance.sandboxes import idempotency, lifecycle, queries, specs
from appliance.sandboxes.models import Kind, Sandbox
from appliance.sandboxes.states import UNFINISHED, State
from appliance.schemas import STRING, integer, record
from webui.api import reading
from webui.api.pages import PAGE_BYTES
from webui.e2b import access, options, waking
from webui.e2b.errors import Unsupported
from webui.e2b.waking import WAIT_SECONDS
from webui.streams import slot

ENVD_VERSION = "0.6.4"  # The SDKs switch their features on by this.
_TOO_LATE = "its caller could wait no longer"

_LIST = {
    "metadata": STRING,
    "state": schemas.array(STRING),
    "template": STRING,
    "startedAfter": STRING,
    "order": {"enum": ["asc", "desc"], "default": "desc"},
    "limit": integer(1, default=100),
    "nextToken": integer(0, schemas.LARGEST_NUMBER),
}


def _state(sandbox: Sandbox) -> str:
    return "paused" if sandbox.state in (State.PAUSING, State.PAUSED) else "running"


def _show(sandbox: Sandbox) -> dict[str, Any]:
    started, paused = sandbox.started_at or sandbox.created_at, sandbox.state == State.PAUSED
    return {
        "sandboxID": sandbox.id,
        "templateID": sandbox.image,
        "alias": sandbox.image,
        "clientID": "fumehood",
        "envdVersion": ENVD_VERSION,
        "state": _state(sandbox),
        "startedAt": started,
        "endAt": sandbox.deadline or started + timedelta(seconds=sandbox.timeout),
        "expiresAt": sandbox.deadline if paused else None,
        "pausedRetentionSeconds": None,
        "cpuCount": sandbox.vcpus,
        "memoryMB": sandbox.memory_mib,
        "diskSizeMB": sandbox.disk_mib,
        "metadata": sandbox.labels,
        "allowInternetAccess": False if sandbox.narrowing.get("deny_all") else None,
        "network": {f"{name}Out": sandbox.narrowing[name] for name in ("allow", "deny") if name in sandbox.narrowing},
        "lifecycle": {
            "autoResume": sandbox.auto_resume,
            "onTimeout": "pause" if sandbox.on_timeout == "pause" else "kill",
        },
    }


def _opened(request: HttpRequest, caller: Caller, sandbox: Sandbox) -> dict[str, Any]:
    return _show(sandbox) | {
        "envdAccessToken": access.access_token(caller, sandbox.id),
        "trafficAccessToken": traffic.token_for(caller, sandbox),
        "domain": _domain(request),
    }


def _domain(request: HttpRequest) -> str:
    """What the SDKs put after `PORT-ID.` to name a sandbox. Given none, they would take E2B's public domain."""
    host = request.get_host().lower()
    name = split_domain_port(host)[0]
    if name == f"api.{names.domain()}":
        return host.removeprefix("api.")
    if host_settings.SANDBOX_DOMAIN or (names.domain() and not name.startswith("api.")):
        return names.domain_and_port()
    if name.startswith("[") or name.replace(".", "").isdigit():
        return "fumehood.invalid"  # An address has no names below it, and this name resolves nowhere.
    return host if name == host_settings.PUBLIC_NAME.lower() else host.removeprefix("api.")


def alive(caller: Caller, id: str) -> Sandbox:
    """To the SDKs, a sandbox that has ended does not exist."""
    sandbox = queries.get(caller, Kind.SANDBOX, id)
    if sandbox.is_final or sandbox.ending:
        cause = sandbox.error or (f"{sandbox.state} by {sandbox.ended_by}" if sandbox.ended_by else sandbox.state)
        raise NotFound(f"sandbox {id} has ended: {cause}")
    return sandbox


@contextmanager
def _ending_on_error(caller: Caller, ids: list[str]) -> Iterator[None]:
    """A wait raises when its client hangs up, and nobody would then know of these sandboxes."""
    try:
        yield
    except Problem:
        for id in ids:
            with suppress(Problem):
                lifecycle.end(caller, Kind.SANDBOX, id, _TOO_LATE)
        raise


def _started(caller: Caller, id: str, seconds: float = WAIT_SECONDS) -> Sandbox:
    """A new sandbox, once it runs. One that is late is destroyed: its caller would never learn its id."""
    with _ending_on_error(caller, [id]):
        sandbox = lifecycle.settled(caller, id, seconds)
    if sandbox.state == State.RUNNING:
        return sandbox
    lifecycle.end(caller, Kind.SANDBOX, id, _TOO_LATE)
    raise Unavailable(f"the sandbox did not start: {sandbox.error or f'it is still {sandbox.state}; the host is busy'}")


def create(request: HttpRequest, caller: Caller) -> HttpResponseBase:
    asked, auto_resume = options.new_sandbox(caller, given := body(request, caller))
    if given.get("network") and given["network"].get("exposeLocalhostPorts") is False and caller.can("ports.open"):
        raise Unsupported("network.expose_localhost_ports=False", "a role without ports.open reaches no port")
    with slot(caller):
        sandbox = lifecycle.create(caller, asked, key := request.headers.get(idempotency.HEADER, ""), auto_resume)
        if not key:
            sandbox = _started(caller, sandbox.id)
        # With a key the caller can ask again, so a sandbox that is late is kept.
        elif not (sandbox := lifecycle.settled(caller, alive(caller, sandbox.id).id, WAIT_SECONDS)).started_at:
            raise Unavailable(f"the sandbox has not started: {sandbox.error or 'the host is busy; send this again'}")
    return JsonResponse(_opened(request, caller, sandbox), status=201)


def info(request: HttpRequest, caller: Caller, id: str) -> HttpResponseBase:
    return JsonResponse(_show(alive(caller, id)))


def listing(request: HttpRequest, caller: Caller) -> HttpResponseBase:
    """Only the caller's own, whatever else its role may see: programs kill all that they list."""
    query = reading.query(request.GET, _LIST)
    ascending = query["order"] == "asc"
    found = queries.visible(caller, Kind.SANDBOX).filter(owner=caller.account.pk, state__in=UNFINISHED, ending="")
    if "nextToken" in query:
        found = found.filter(**{"number__gt" if ascending else "number__lt": query["nextToken"]})
    if "template" in query:
        found = found.filter(image=query["template"])
    if "startedAfter" in query:
        found = found.filter(started_at__gte=_time(query["startedAfter"]))
    labels = {unquote(name): unquote(value) for name, value in parse_qsl(query.get("metadata", ""), True)}
    default_states = ["running", "paused"] if request.path.startswith("/v2/") else ["running"]
    states = ",".join(query.get("state", default_states)).split(",")
    page: list[dict[str, Any]] = []
    size, last, headers = 0, 0, {}
    for sandbox in found.order_by("number" if ascending else "-number").defer("env").iterator(chunk_size=20):
        if _state(sandbox) not in states or not labels.items() <= sandbox.labels.items():
            continue
        if len(page) == query["limit"] or size >= PAGE_BYTES:
            headers["X-Next-Token"] = str(last)
            break
        page.append(_show(sandbox))
        size, last = size + len(str(page[-1])), sandbox.number
    return JsonResponse(page, safe=False, headers=headers)


def _time(text: str) -> Any:
    with suppress(ValueError, OverflowError):
        if when := parse_datetime(text):
            return when.astimezone(UTC) if when.tzinfo else when.replace(tzinfo=UTC)
    raise Invalid(faults=[Fault("is not an ISO 8601 time", "startedAfter")])


def connect(request: HttpRequest, caller: Caller, id: str) -> HttpResponseBase:
    """Resumes a paused sandbox. A running one's deadline moves only if that makes it later."""
    timeout = options.resumed(body(request, caller))
    sandbox = alive(caller, id)
    guarded(lifecycle.own)(caller, id)
    resuming = sandbox.state != State.RUNNING
    if resuming:
        sandbox = waking.resumed(caller, id, timeout)
    elif timeout and sandbox.deadline and timezone.now() + timedelta(seconds=timeout) > sandbox.deadline:
        sandbox = lifecycle.extend(caller, id, timeout)
    return JsonResponse(_opened(request, caller, sandbox), status=201 if resuming else 200)


def set_timeout(request: HttpRequest, caller: Caller, id: str) -> HttpResponseBase:
    asked = options.accepted(body(request, caller), record({"timeout": integer(0)}, ["timeout"]))
    lifecycle.extend(caller, alive(caller, id).id, asked["timeout"])
    return HttpResponse(status=204)


def pause(request: HttpRequest, caller: Caller, id: str) -> HttpResponseBase:
    options.accepted(body(request, caller), record({}))
    with slot(caller):
        lifecycle.pause(caller, alive(caller, id).id)
        sandbox = lifecycle.settled(caller, id, WAIT_SECONDS)
    if _state(sandbox) != "paused":  # Not a 409, which the SDKs read as "it was paused already".
        raise Problem(f"sandbox {id} is {sandbox.state}: {sandbox.error}")
    return HttpResponse(status=204)


def fork(request: HttpRequest, caller: Caller, id: str) -> HttpResponseBase:
    schema = record({"timeout": specs.TIMEOUT, "count": lifecycle.FORK_COUNT})
    asked = options.accepted(body(request, caller), schema)
    deadline = time.monotonic() + WAIT_SECONDS
    results: list[dict[str, Any]] = []
    with slot(caller):
        ids = [copy.id for copy in lifecycle.fork(caller, alive(caller, id).id, **asked)]
        with _ending_on_error(caller, ids):
            for copy_id in ids:
                try:
                    copy = _started(caller, copy_id, deadline - time.monotonic())
                    results.append({"sandbox": _opened(request, caller, copy)})
                except Unavailable as error:
                    results.append({"error": {"code": error.status, "message": str(error)}})
    return JsonResponse(results, safe=False, status=201)


def kill(request: HttpRequest, caller: Caller, id: str) -> HttpResponseBase:
    lifecycle.end(caller, Kind.SANDBOX, alive(caller, id).id)
    # Waiting lets the next create have this one's place. A caller at its limit of streams must still be able to kill.
    with suppress(TooMany), slot(caller):
        queries.wait_until(caller, Kind.SANDBOX, id, lambda _: False, WAIT_SECONDS)
    return HttpResponse(status=204)


def body(request: HttpRequest, caller: Caller) -> dict[str, Any]:
    document = reading.json_body(request)
    caller.confirm()
    return document
