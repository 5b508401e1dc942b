"""Cursor pages: `results`, and in `next` the address of the page that follows."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.http import HttpRequest
from rest_framework.pagination import BasePagination
from rest_framework.response import Response

from appliance import schemas
from appliance.errors import Fault, Invalid
from appliance.store.transactions import snapshot

PAGE_BYTES = 4 << 20
_ROWS_AT_ONCE = 20

PAGE_QUERY: dict[str, schemas.Schema] = {
    "limit": schemas.integer(
        1, 1000, default=100, description="The most results on one page. A page also ends at 4 MiB."
    ),
    "cursor": {"type": "string", "maxLength": 200, "description": "Where the page starts. Take it from `next`."},
}


class Pagination(BasePagination):
    following: str | None = None

    def get_paginated_response(self, data: Any) -> Response:
        return Response({"results": list(data), "next": self.following})

    def get_paginated_response_schema(self, schema: Any) -> dict[str, Any]:
        return schemas.complete({"results": schema, "next": schemas.nullable(schemas.STRING)})


def page_of(item: schemas.Schema) -> dict[str, Any]:
    return Pagination().get_paginated_response_schema({"type": "array", "items": item})


def page(
    request: HttpRequest,
    query: Mapping[str, Any],
    objects: QuerySet[Any],
    show: Callable[[Any], Any],
    order: str,
    large_rows: bool = False,
) -> Response:
    """One page of `objects` by the unique field `order` (`-number` for newest first). See PAGE_QUERY."""
    field, limit = order.lstrip("-"), query["limit"]
    if cursor := query.get("cursor"):
        try:
            objects = objects.filter(**{f"{field}__{'lt' if order[0] == '-' else 'gt'}": cursor})
        except (ValueError, ValidationError):
            raise Invalid(faults=[Fault("is not one that `next` gave", "cursor")]) from None
    objects = objects.order_by(order)
    with snapshot() if large_rows else nullcontext():
        found = _in_chunks(objects, limit + 1) if large_rows else objects[: limit + 1]
        return cut_page(request, found, limit, show, field)


def _in_chunks(objects: QuerySet[Any], most: int) -> Iterator[Any]:
    """Read the rows a few at a time, since each may be large and the page may be full after the first of them."""
    keys = list(objects.values_list("pk", flat=True)[:most])
    for start in range(0, len(keys), _ROWS_AT_ONCE):
        yield from objects.filter(pk__in=keys[start : start + _ROWS_AT_ONCE])


def cut_page(
    request: HttpRequest, found: Iterable[Any], limit: int, show: Callable[[Any], Any], key: str, marker: str = "cursor"
) -> Response:
    """The first `limit` of `found`, or as many as fit into `PAGE_BYTES`, but at least one.

    If there are more, `next` has the last one's attribute `key` as its `marker`.
    """
    results: list[Any] = []
    size, last, pages = 0, None, Pagination()
    for item in found:
        shown = show(item)
        size += len(json.dumps(shown, default=str))
        if len(results) == limit or (results and size > PAGE_BYTES):
            query = request.GET.copy()
            query[marker] = str(getattr(last, key))
            pages.following = request.build_absolute_uri(f"{request.path}?{query.urlencode()}")
            break
        results.append(shown)
        last = item
    return pages.get_paginated_response(results)


def only_page(results: Iterable[Any], status: int = 200) -> Response:
    """A list that is never cut, in the form of the others."""
    return Response(Pagination().get_paginated_response(results).data, status=status)
