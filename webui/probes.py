"""/healthz and /readyz, which need no token."""

from django.http import HttpRequest, JsonResponse
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe

from appliance import health


@never_cache
@require_safe
def healthz(request: HttpRequest) -> JsonResponse:
    return JsonResponse({"alive": True})


@never_cache
@require_safe
def readyz(request: HttpRequest) -> JsonResponse:
    found = health.check()
    body = {"ready": not found.problems, "problems": found.problems, "draining": found.draining}
    response = JsonResponse(body, status=503 if found.problems else 200)
    response._has_been_logged = True  # type: ignore[attr-defined]  # A probe's "not yet" is no error to log.
    return response
