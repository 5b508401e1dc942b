"""Deletes any number of rows without holding the write lock for long."""

from collections.abc import Iterator
from typing import Any

from django.db.models import QuerySet, Value
from django.db.models.functions import Length

from appliance.store.transactions import write_lock

ROWS = 250
CHARACTERS = 1 << 20


def delete(rows: QuerySet[Any], *long_fields: str) -> int:
    """Delete `rows` in the order of their keys, and return how many went. `long_fields` make batches smaller."""
    size: Any = sum(map(Length, long_fields), Value(0))
    remaining = sized = rows.order_by("pk").annotate(size=size).values_list("pk", "size")
    deleted = 0
    while keys := list(_fitting(list(remaining[:ROWS]))):
        with write_lock():
            deleted += rows.filter(pk__in=keys).delete()[0]
        remaining = sized.filter(pk__gt=keys[-1])
    return deleted


def _fitting(sized: list[tuple[Any, int]]) -> Iterator[Any]:
    total = 0
    for key, size in sized:
        yield key
        if (total := total + size) >= CHARACTERS:
            return
