"""Compares two versions of a document, field by field."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Difference:
    field: str
    removed: list[str]
    added: list[str]


def between(before: Any, after: Any) -> list[Difference]:
    return list(_walk("", before, after))


def _walk(field: str, before: Any, after: Any) -> Iterator[Difference]:
    if isinstance(before, dict) or isinstance(after, dict):
        old, new = (side if isinstance(side, dict) else {} for side in (before, after))
        for key in {**old, **new}:
            yield from _walk(f"{field}.{key}" if field else key, old.get(key), new.get(key))
        return
    was, now = _entries(before), _entries(after)
    if was.keys() != now.keys():
        yield Difference(field, [text for text in was if text not in now], [text for text in now if text not in was])


def _entries(value: Any) -> dict[str, None]:
    values = value if isinstance(value, list) else [] if value is None or value == "" else [value]
    return dict.fromkeys(entry if isinstance(entry, str) else json.dumps(entry) for entry in values)
