"""What every route of the API shares: who is calling, how requests are read, and how errors are told.

class Things(View):
    @describe("Make a thing", body=THING, reply=SHOWN, status=201)
    def post(self, request: Request) -> Response:
        return Response(show(things.create(request.caller, self.body(THING))), status=201)
"""

from collections.abc import Mapping
from typing import Any

from django.http import HttpResponseBase
from rest_framework import request as rest
from rest_framework.negotiation import BaseContentNegotiation
from rest_framework.response import Response
from rest_framework.views import APIView

from appliance.access.authentication import authenticate
from appliance.access.callers import Caller
from appliance.errors import Forbidden, Unauthenticated
from appliance.schemas import Schema, check_storable, validate
from webui.api import problems, reading
from webui.api.openapi import describe
from webui.api.pages import PAGE_QUERY, cut_page, only_page, page, page_of
from webui.api.streams import slot, stream

__all__ = [
    "PAGE_QUERY",
    "Request",
    "Response",
    "View",
    "cut_page",
    "describe",
    "only_page",
    "page",
    "page_of",
    "slot",
    "stream",
]


class Request(rest.Request):
    """For annotations: the framework's request, once `View` has authenticated it."""

    caller: Caller


class _AlwaysJson(BaseContentNegotiation):
    """Each route has one kind of reply, so Accept decides nothing."""

    def select_parser(self, request: Any, parsers: Any) -> Any:
        return None

    def select_renderer(self, request: Any, renderers: Any, format_suffix: Any = None) -> Any:
        return renderers[0], renderers[0].media_type


class View(APIView):
    content_negotiation_class = _AlwaysJson
    http_method_names = ["get", "head", "post", "put", "patch", "delete"]

    def initial(self, request: Any, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        if request.method not in self.allowed_methods:
            self.http_method_not_allowed(request)
        scheme, _, token = request.META.get("HTTP_AUTHORIZATION", "").partition(" ")
        if scheme.lower() != "bearer" or not token.strip():
            raise Unauthenticated("send a token in the header `Authorization: Bearer TOKEN`")
        request.caller = authenticate(token, reading.source(request.META))
        check_storable(kwargs)
        check_storable(dict(request.GET.lists()))

    def body(self, schema: Schema | None = None) -> Any:
        """The request's JSON, validated if there is a schema. No body at all is an empty object."""
        document = reading.json_body(self.request._request)
        self.request.caller.confirm()  # type: ignore[attr-defined]
        if schema is not None:
            validate(document, schema)
        return document

    def query(self, parameters: Mapping[str, Schema]) -> dict[str, Any]:
        """The query's parameters, typed and validated, with their schemas' defaults. An unknown one is refused."""
        return reading.query(self.request.GET, parameters)

    def handle_exception(self, exc: Exception) -> Any:
        caller = getattr(self.request, "caller", None)
        if isinstance(exc, Forbidden) and caller:
            try:
                caller.record_refusal(exc, f"{self.request.method} {self.request.path}")
            except Exception as failure:
                exc = failure
        return problems.respond(exc)

    def finalize_response(self, request: Any, response: HttpResponseBase, *args: Any, **kwargs: Any) -> Any:
        response.headers.setdefault("Cache-Control", "no-store")
        response.headers.setdefault("X-Content-Type-Options", "nosniff")
        return super().finalize_response(request, response, *args, **kwargs)  # type: ignore[arg-type]
