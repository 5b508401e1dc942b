"""Cuts lists into pages: by a cursor where they grow without end, and by number where admins write them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from django.core.paginator import Paginator
from django.db.models import Q, QuerySet
from django.http import HttpRequest

from appliance.errors import Invalid

SIZE = 50


@dataclass(frozen=True)
class Page:
    """A page of a list. `previous` and `next` are query strings, or empty at either end."""

    rows: Sequence[Any]
    previous: str
    next: str
    words: tuple[str, str]
    position: str = ""


def cursor(request: HttpRequest) -> int | None:
    text = request.GET.get("before", "")
    if text and not (text.isascii() and text.isdecimal() and len(text) <= 18):
        raise Invalid("this address has a page marker that the console did not make")
    return int(text) if text else None


def by_cursor(request: HttpRequest, found: Sequence[Any], key: Callable[[Any], int], size: int = SIZE) -> Page:
    """Make a page of `found`, which is newest first and has one row more than `size` if there are more."""
    rows = found[:size]
    newest = _with(request, before=None) if request.GET.get("before") else ""
    older = _with(request, before=key(rows[-1])) if len(found) > size else ""
    return Page(rows, newest, older, ("Newest", "Older"))


def by_number(request: HttpRequest, items: Any, size: int = SIZE) -> Page:
    page = Paginator(items, size).get_page(request.GET.get("page"))
    return Page(
        list(page),
        _with(request, page=page.previous_page_number()) if page.has_previous() else "",
        _with(request, page=page.next_page_number()) if page.has_next() else "",
        ("Previous", "Next"),
        f"{page.start_index():,} to {page.end_index():,} of {page.paginator.count:,}",
    )


def by_name(request: HttpRequest, items: QuerySet[Any] | list[Any]) -> Page:
    """Keep the items whose name or description has the words in `?q=`."""
    if wanted := request.GET.get("q", "").strip()[:200].lower():
        if isinstance(items, list):
            items = [item for item in items if wanted in f"{item.name}\n{getattr(item, 'description', '')}".lower()]
        else:
            items = items.filter(Q(name__icontains=wanted) | Q(description__icontains=wanted))
    return by_number(request, items)


def _with(request: HttpRequest, **changed: int | None) -> str:
    query = request.GET.copy()
    for name, value in changed.items():
        query.setlist(name, [] if value is None else [str(value)])
    return f"?{query.urlencode()}"
