"""Sorts requests by interface, and sets the terms on which a browser gets pages."""

import re
from collections.abc import Callable

from django.conf import settings
from django.core.exceptions import DisallowedHost
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.http.request import split_domain_port
from django.template.response import SimpleTemplateResponse
from django.urls import resolve
from django.utils.http import is_same_domain

from appliance.errors import Invalid
from appliance.ports import names
from webui.api import problems
from webui.console import cookies

Handler = Callable[[HttpRequest], HttpResponseBase]

POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)
_FOR_BROWSERS = re.compile(r"/(?:$|favicon\.ico$|console(?:/|$)|static/)")
_SDK_HOST = re.compile(r"(?:api|(?:49983|49999)-[a-z0-9]+)\.[a-z0-9.-]{1,253}(?::[0-9]{1,5})?", re.IGNORECASE)
_FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")


def by_interface(pages: Handler) -> Handler:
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
        if for_browser and _is_for_guests(host):
            return problems.respond(
                Invalid("this name is for sandboxes, and the console is not served at it", field="Host")
            )
        request.META["HTTP_COOKIE"] = cookies.ascii_only(request.META.get("HTTP_COOKIE", ""))
        response = pages(request) if for_browser else _call_view(request)
        if isinstance(response, HttpResponse) and response.status_code not in (204, 304):
            response.headers.setdefault("Content-Length", str(len(response.content)))
        return response

    return route


def _is_for_guests(host: str) -> bool:
    """Whether a guest's page could be served at this name, or could set plain cookies for it."""
    name = split_domain_port(host)[0]
    shares_cookies = not settings.SESSION_COOKIE_SECURE and is_same_domain(name, f".{names.LOCAL_DOMAIN}")
    return shares_cookies or bool(names.parse_host(name))


def _call_view(request: HttpRequest) -> HttpResponseBase:
    request.resolver_match = match = resolve(request.path_info)
    response = match.func(request, *match.args, **match.kwargs)
    return response.render() if isinstance(response, SimpleTemplateResponse) else response


def page_terms(inner: Handler) -> Handler:
    """No page is cached or runs inline code, and no form is read that is too large to hold in memory.

    Another origin may only lead a visitor here. A guest's page can be of the same site, so cookies come with its calls.
    """

    def respond(request: HttpRequest) -> HttpResponseBase:
        length, most = str(request.META.get("CONTENT_LENGTH") or ""), settings.DATA_UPLOAD_MAX_MEMORY_SIZE
        response: HttpResponseBase
        foreign = request.headers.get("Sec-Fetch-Site") in ("same-site", "cross-site")
        if foreign and request.headers.get("Sec-Fetch-Mode") != "navigate":
            response = HttpResponse("Other origins cannot call the console.", status=403, content_type="text/plain")
        elif request.content_type in _FORMS and length.isdecimal() and (len(length) > 20 or int(length) > most):
            text = f"A form is limited to {most >> 20} MiB. Go back, and send less."
            response = HttpResponse(text, status=413, content_type="text/plain")
        else:
            response = inner(request)
        response.headers.setdefault("Content-Security-Policy", POLICY)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    return respond
