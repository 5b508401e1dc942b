"""Sorts requests by door, and sets the terms on which a browser gets pages."""

import re
from collections.abc import Callable

from django.conf import settings
from django.core.exceptions import DisallowedHost
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.template.response import SimpleTemplateResponse
from django.urls import resolve

from appliance.errors import Invalid
from webui.api import problems

Handler = Callable[[HttpRequest], HttpResponseBase]

POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)
_FOR_BROWSERS = re.compile(r"/(?:$|favicon\.ico$|console(?:/|$)|static/)")
_SDK_HOST = re.compile(r"(?:api|49983-[a-z0-9]+)\.[a-z0-9.-]{1,253}(?::[0-9]{1,5})?", re.IGNORECASE)
_FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")


def doors(pages: Handler) -> Handler:
    """Comes first. The API, the E2B routes and the probes go by tokens, and so pass no other middleware."""

    def route(request: HttpRequest) -> HttpResponseBase:
        for_browser = bool(_FOR_BROWSERS.match(request.path_info))
        host = request.META.get("HTTP_HOST", "")
        if not for_browser and _SDK_HOST.fullmatch(host):
            request.get_host = lambda: host  # type: ignore[method-assign]
        try:
            request.get_host()  # Or else a web page could reach a local appliance by pointing its own name at it.
        except DisallowedHost:
            return problems.respond(Invalid("this appliance answers only to localhost and 127.0.0.1", field="Host"))
        response = pages(request) if for_browser else _call_view(request)
        if isinstance(response, HttpResponse) and response.status_code not in (204, 304):
            response.headers.setdefault("Content-Length", str(len(response.content)))
        return response

    return route


def _call_view(request: HttpRequest) -> HttpResponseBase:
    request.resolver_match = match = resolve(request.path_info)
    response = match.func(request, *match.args, **match.kwargs)
    return response.render() if isinstance(response, SimpleTemplateResponse) else response


def page_terms(inner: Handler) -> Handler:
    """No page is cached or runs inline code, and no form is read that is too large to hold in memory."""

    def respond(request: HttpRequest) -> HttpResponseBase:
        length, most = str(request.META.get("CONTENT_LENGTH") or ""), settings.DATA_UPLOAD_MAX_MEMORY_SIZE
        response: HttpResponseBase
        if request.content_type in _FORMS and length.isdecimal() and (len(length) > 20 or int(length) > most):
            text = f"A form is limited to {most >> 20} MiB. Go back, and send less."
            response = HttpResponse(text, status=413, content_type="text/plain")
        else:
            response = inner(request)
        response.headers.setdefault("Content-Security-Policy", POLICY)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    return respond
