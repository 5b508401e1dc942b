"""How every configuration object is found, written and removed: with its version checked and its event recorded."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from django.db.models import QuerySet
from django.utils import timezone

from appliance import schemas
from appliance.access import references
from appliance.access.callers import Caller
from appliance.access.models import Configured
from appliance.errors import Conflict, Fault, Invalid, NotFound, Problem
from appliance.store import generation

NEW = 0  # The version of an object that does not exist yet. Pass it to create, and never to replace.

Item = TypeVar("Item", bound=Configured)
Result = TypeVar("Result")


@dataclass(frozen=True)
class Change:
    """`before` is None for something new, and `after` for something deleted."""

    subject: str
    before: Any
    after: Any
    note: str = ""

    @property
    def action(self) -> str:
        if self.before == self.after:
            return "unchanged"
        return "created" if self.before is None else "deleted" if self.after is None else "changed"

    def __bool__(self) -> bool:
        return self.before != self.after


def find(objects: QuerySet[Item], name: str, noun: str = "") -> Item:
    schemas.check_storable(name, "name")
    if found := objects.filter(name=name).first():
        return found
    raise NotFound(references.missing(noun or objects.model.NOUN, name, objects.values_list("name", flat=True)))


def existing(objects: QuerySet[Item], name: str, version: int | None) -> Item | None:
    """The object that saving under `name` would replace, if any."""
    schemas.validate(name, schemas.NAME, "name")
    found = objects.filter(name=name).first() or objects.filter(name__iexact=name).first()
    if found and found.name != name:
        raise Conflict(f'"{name}" differs from the {found.noun} "{found.name}" only in case', field="name")
    check_version(f'{found.noun if found else objects.model.NOUN} "{name}"', found.version if found else NEW, version)
    return found


def check_version(what: str, current: int, expected: int | None) -> None:
    if expected is None or expected == current:
        return
    if expected == NEW:
        raise Conflict(f"{what} already exists", field="name")
    happened = "deleted" if current == NEW else "changed"
    raise Conflict(f"{what} was {happened} after you read it; read it again and redo your change", field="version")


def write(caller: Caller, item: Configured, before: dict[str, Any] | None, note: str = "") -> Change:
    """Save `item`, if it differs from `before`."""
    change = Change(item.subject, before, item.document, note)
    if change:
        item.version += before is not None
        item.updated_at = timezone.now()
        item.save()
        announce(caller, change)
    return change


def remove(caller: Caller, item: Configured, version: int | None = None) -> Change:
    check_version(f'{item.noun} "{item.name}"', item.version, version)
    references.refuse_if_used(item.noun, item.name)
    change = Change(item.subject, item.document, None)
    item.delete()
    announce(caller, change)
    return change


def announce(caller: Caller, change: Change) -> None:
    detail = {"action": change.action, "before": change.before, "after": change.after}
    caller.record(
        "config.changed", subject=change.subject, detail={**detail, "note": change.note} if change.note else detail
    )
    generation.advance()


@contextmanager
def within(field: str) -> Iterator[None]:
    """Place the faults of a part in the whole: `allow[2]` becomes `profiles.coding.allow[2]`."""
    try:
        yield
    except Problem as problem:
        faults = [
            replace(fault, field=field + fault.field if fault.field[:1] == "[" else schemas.place(field, fault.field))
            for fault in problem.faults
        ]
        raise type(problem)(faults=faults) from None


def refuse(faults: list[Fault]) -> None:
    if faults:
        raise Invalid(faults=faults[: schemas.MOST_FAULTS])


def each(documents: Mapping[str, Any], step: Callable[[str, Any], Result]) -> list[Result]:
    """`step(name, document)` for all, and then one Invalid with everything that was wrong, each under its name."""
    results, faults = [], []
    for name, document in documents.items():
        try:
            with within(name):
                results.append(step(name, document))
        except Invalid as error:
            faults += error.faults
            if len(faults) >= schemas.MOST_FAULTS:
                break
    refuse(faults)
    return results
