"""Describes routes for the OpenAPI document, with the same JSON Schemas that validate their requests."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from drf_spectacular.openapi import AutoSchema
from drf_spectacular.utils import OpenApiParameter, OpenApiResponse, extend_schema
from rest_framework.serializers import BaseSerializer, ListSerializer

from appliance.schemas import Schema
from webui.api import problems

BYTES = {"type": "string", "format": "binary"}
JSON = "application/json"


class Route(NamedTuple):
    """What `describe` leaves on a method for its view to act on."""

    reply: Any = None
    status: int = 200
    needs: tuple[str, ...] = ()


def describe(
    summary: str,
    *,
    body: Schema | None = None,
    reply: Schema | BaseSerializer | None = None,
    needs: tuple[str, ...] = (),
    status: int | tuple[int, ...] = 200,
    query: Mapping[str, Schema] | None = None,
    headers: Mapping[str, Schema] | None = None,
    body_type: str = JSON,
    reply_type: str | tuple[str, ...] = JSON,
) -> Callable[[Any], Any]:
    """Decorate a view's method, whose docstring becomes the description. Mark a parameter with `x-required`.

    `reply` is a serializer, with `many=True` for a page, or the JSON Schema of a document that is sent as it is.
    The caller must hold one of the permissions in `needs`, which is checked before anything is read.
    """
    statuses = (status,) if isinstance(status, int) else status
    types = (reply_type,) if isinstance(reply_type, str) else reply_type
    responses: dict[Any, Any] = {}
    for code in statuses:
        for kind in types:
            schema = reply or ({"type": "object"} if kind == JSON else BYTES)
            responses[code, kind] = OpenApiResponse(None if code == 204 else schema, "Done")
    for refusal, meaning in _PROBLEMS.items():
        responses[refusal, problems.MEDIA_TYPE] = OpenApiResponse({"$ref": "#/components/schemas/Problem"}, meaning)
    places: dict[Any, Any] = {OpenApiParameter.QUERY: query, OpenApiParameter.HEADER: headers}
    parameters = [
        OpenApiParameter(name, dict(schema), where, bool(schema.get("x-required")), schema.get("description", ""))
        for where, given in places.items()
        for name, schema in (given or {}).items()
    ]
    if body is None and body_type != JSON:
        body = BYTES
    request = None if body is None else {body_type: dict(body)}

    def decorate(method: Any) -> Any:
        method.route = Route(reply, statuses[0], needs)
        return extend_schema(summary=summary, request=request, responses=responses, parameters=parameters)(method)

    return decorate


_PROBLEMS = {"4XX": "Refused. The document names the field and the cause.", "503": "Unavailable for now. Try again."}


class Inspector(AutoSchema):
    def get_operation_id(self) -> str:
        steps = re.findall(r"[a-z0-9]+", self.path.removeprefix("/api/v1/").replace("{", "by-"))
        return "_".join([self.method.lower(), *steps])

    def get_auth(self) -> list[Any]:
        return [{"token": []}]

    def _is_list_view(self, serializer: Any = None) -> bool:
        return isinstance(serializer, ListSerializer)
