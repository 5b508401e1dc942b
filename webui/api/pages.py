"""Cursor pages: `results`, and in `next` the address of the page that follows."""

from collections.abc import Callable, Mapping
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.http import HttpRequest
from rest_framework.response import Response

from appliance import schemas
from appliance.errors import Fault, Invalid

PAGE_QUERY: dict[str, schemas.Schema] = {
    "limit": schemas.integer(1, 1000, default=100, description="The most results on one page."),
    "cursor": {"type": "string", "maxLength": 200, "description": "Where the page starts. Take it from `next`."},
}


def page_of(item: schemas.Schema) -> dict[str, Any]:
    return schemas.record(
        {"results": {"type": "array", "items": item}, "next": schemas.nullable(schemas.STRING)},
        required=["results", "next"],
    )


def page(
    request: HttpRequest, query: Mapping[str, Any], objects: QuerySet[Any], show: Callable[[Any], Any], order: str
) -> Response:
    """One page of `objects` by the unique field `order` (`-number` for newest first). See PAGE_QUERY."""
    field, limit = order.lstrip("-"), query["limit"]
    if cursor := query.get("cursor"):
        try:
            objects = objects.filter(**{f"{field}__{'lt' if order[0] == '-' else 'gt'}": cursor})
        except (ValueError, ValidationError):
            raise Invalid(faults=[Fault("is not one that `next` gave", "cursor")]) from None
    found = list(objects.order_by(order)[: limit + 1])
    following = next_url(request, cursor=getattr(found[limit - 1], field)) if len(found) > limit else None
    return Response({"results": [show(item) for item in found[:limit]], "next": following})


def next_url(request: HttpRequest, **changed: Any) -> str:
    query = request.GET.copy()
    for name, value in changed.items():
        query[name] = str(value)
    return request.build_absolute_uri(f"{request.path}?{query.urlencode()}")
