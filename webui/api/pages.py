"""Cursor pages: `results`, and in `next` the address of the page that follows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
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
    return cut_page(request, list(objects.order_by(order)[: limit + 1]), limit, show, field)


def cut_page(
    request: HttpRequest, found: Sequence[Any], limit: int, show: Callable[[Any], Any], key: str, marker: str = "cursor"
) -> Response:
    """The first `limit` of `found`. If there are more, `next` has the last one's attribute `key` as its `marker`."""
    following = None
    if len(found) > limit:
        query = request.GET.copy()
        query[marker] = str(getattr(found[limit - 1], key))
        following = request.build_absolute_uri(f"{request.path}?{query.urlencode()}")
    return Response({"results": [show(item) for item in found[:limit]], "next": following})


def only_page(results: Iterable[Any], status: int = 200) -> Response:
    """A list that is never cut, in the form of the others."""
    return Response({"results": list(results), "next": None}, status=status)
