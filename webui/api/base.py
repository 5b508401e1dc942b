"""The view that every route of the API extends. docs/api.md shows how a route is written."""

from collections.abc import Mapping
from typing import Any

from django.http import HttpResponseBase
from rest_framework import request as rest
from rest_framework.negotiation import BaseContentNegotiation
from rest_framework.response import Response
from rest_framework.views import APIView

from appliance.access.callers import Caller
from appliance.schemas import Schema, check_storable, validate
from webui.api import reading
from webui.api.openapi import Route, describe
from webui.api.pages import PAGE_QUERY, Pagination, cut_page, only_page, page, page_of
from webui.streams import slot, stream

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
    pagination_class: type[Pagination] = Pagination
    format_kwarg = None
    request: Request

    def initial(self, request: Any, *args: Any, **kwargs: Any) -> None:
        if request.method not in self.allowed_methods:
            self.http_method_not_allowed(request)
        self.route: Route = getattr(getattr(self, request.method.lower()), "route", Route())
        self.perform_authentication(request)
        self.check_throttles(request)  # The framework has this last, but each refusal adds an event to the trail.
        self.check_permissions(request)
        check_storable(kwargs)
        check_storable(dict(request.GET.lists()))

    def body(self, schema: Schema | None = None) -> Any:
        """The request's JSON, validated if there is a schema. No body at all is an empty object."""
        document = reading.json_body(self.request._request)
        self.request.caller.confirm()
        if schema is not None:
            validate(document, schema)
        return document

    def query(self, parameters: Mapping[str, Schema]) -> dict[str, Any]:
        """The query's parameters, typed and validated, with their schemas' defaults. An unknown one is refused."""
        return reading.query(self.request.GET, parameters)

    def show(self, thing: Any) -> dict[str, Any]:
        """Serialize one object by the route's `reply`."""
        return getattr(self.route.reply, "child", self.route.reply).to_representation(thing)

    def reply(self, thing: Any, **headers: str) -> Response:
        """Answer with the route's `reply` and its first `status`. A list comes on one page."""
        if hasattr(self.route.reply, "child"):
            return only_page(map(self.show, thing), self.route.status)
        return Response(self.show(thing), self.route.status, headers=headers)

    def finalize_response(self, request: Any, response: HttpResponseBase, *args: Any, **kwargs: Any) -> Any:
        response.headers.setdefault("Cache-Control", "no-store")
        response.headers.setdefault("X-Content-Type-Options", "nosniff")
        return super().finalize_response(request, response, *args, **kwargs)  # type: ignore[arg-type]
