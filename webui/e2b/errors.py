"""Tells errors in the two forms that the SDKs turn into their own exceptions."""

from django.http import JsonResponse

from appliance.errors import Problem
from appliance.machines.guest import DiskFull
from webui.api.problems import as_problem

_RPC_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    409: "failed_precondition",
    413: "invalid_argument",
    429: "resource_exhausted",
    501: "unimplemented",
    502: "unavailable",
    503: "unavailable",
}


class Unsupported(Problem):
    status, code = 501, "unsupported"

    def __init__(self, what: str, instead: str = "") -> None:
        super().__init__(f"Fumehood does not support {what}" + (f"; {instead}" if instead else ""))


class NotRunning(Problem):
    status, code = 502, "not_running"

    def __init__(self, why: Problem) -> None:
        # The SDKs look for the words "was not found" to tell this from a network's fault.
        super().__init__(f"a running sandbox was not found: {why}")


class AlreadyExists(Problem):
    status, code = 409, "already_exists"


class DeadlineExceeded(Problem):
    status, code = 504, "deadline_exceeded"


def rpc_error(problem: Problem) -> dict[str, str]:
    own = isinstance(problem, AlreadyExists | DeadlineExceeded)
    return {"code": problem.code if own else _RPC_CODES.get(problem.status, "internal"), "message": str(problem)}


def respond(error: Exception, rpc: bool = False) -> JsonResponse:
    problem = as_problem(error)
    status = 507 if isinstance(problem, DiskFull) else problem.status
    response = JsonResponse(rpc_error(problem) if rpc else {"code": status, "message": str(problem)}, status=status)
    if isinstance(problem, Unsupported | NotRunning):
        response._has_been_logged = True  # type: ignore[attr-defined]  # Django logs every 5xx as our fault.
    if seconds := getattr(problem, "retry_after", None):
        response["Retry-After"] = str(seconds)
    else:
        response["Should-Retry"] = "false"  # Only a rate limit passes by itself; the rest should be heard at once.
    return response
