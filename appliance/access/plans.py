"""Changes the configuration in two steps, so that the write lock is held only for the writing.

First a plan is worked out on a snapshot, which may take seconds. Then the lock is taken, and the plan is written unless
something that it has read has changed, in which case it is worked out anew. A dry run is the first step alone.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any, TypeVar

from django.db import connection
from django.db.models.functions import Lower
from django.utils import timezone

from appliance import schemas
from appliance.access import references
from appliance.access.callers import Caller
from appliance.access.changes import NEW, Change, Item, check_version
from appliance.access.models import Configured
from appliance.audit import chain
from appliance.errors import Conflict, Fault
from appliance.store import generation
from appliance.store.models import Setting
from appliance.store.transactions import LIMIT, snapshot, write_lock

T = TypeVar("T")

_LEAST_ATTEMPTS = 3
_RETRY_SECONDS = 20


class Plan:
    """Changes that are not written yet. Its lookups see the configuration as it will be with them."""

    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self._changes: list[Change] = []
        self._reads: dict[Callable[[], Any], None] = {}
        self._actions: list[Callable[[], object]] = []
        # By model, then by name in lower case. None stands for a name that was looked up and is free.
        self._known: dict[type[Configured], dict[str, Any]] = defaultdict(dict)
        self._staged: dict[type[Configured], list[Any]] = defaultdict(list)
        self._settings: dict[str, Any] = {}
        self._names: dict[str, set[str]] = {}
        self._needed: dict[str, set[str]] = defaultdict(set)

    @cached_property
    def head(self) -> int:
        """The id of the newest event."""
        return chain.head()

    def depends_on(self, read: Callable[[], Any]) -> None:
        """The plan holds only while `read()` gives the same. It reads configuration, and quickly: under the lock."""
        self._reads[read] = None

    def read(self, read: Callable[[], T]) -> T:
        self.depends_on(read)
        return read()

    def then(self, action: Callable[[], object]) -> None:
        """Have `action` run in the transaction that writes the plan, after that."""
        self._actions.append(action)

    def load(self, model: type[Configured], names: Iterable[str]) -> None:
        """Read these objects in one query, ahead of `find` and `existing`."""
        known = self._known[model]
        if wanted := {name.lower() for name in names} - known.keys():
            rows = model._default_manager.alias(folded=Lower("name")).filter(folded__in=wanted)
            known.update(dict.fromkeys(wanted))
            known.update({item.name.lower(): item for item in rows.all()})
            self.depends_on(lambda: set(rows.values_list("pk", "version")))

    def find(self, model: type[Item], name: str) -> Item | None:
        """The object of this name, in whatever case."""
        self.load(model, [name])
        return self._known[model][name.lower()]

    def existing(self, model: type[Item], name: str, version: int | None) -> Item | None:
        """The object that saving under `name` would replace, if any."""
        schemas.validate(name, schemas.NAME, "name")
        found = self.find(model, name)
        if found and found.name != name:
            raise Conflict(f'"{name}" differs from the {found.noun} "{found.name}" only in case', field="name")
        check_version(f'{found.noun if found else model.NOUN} "{name}"', found.version if found else NEW, version)
        return found

    def staged(self, model: type[Item]) -> list[Item]:
        return self._staged[model]

    def names(self, kind: str) -> set[str]:
        """The names of all profiles, secrets, images or roles."""
        if kind not in self._names:
            # Configuration may be applied before the first image is installed.
            self._names[kind] = {*references.names(kind), *(["base"] if kind == "image" else [])}
        return self._names[kind]

    def has(self, kind: str, name: str) -> bool:
        if kind not in self._needed:
            self.depends_on(lambda: self._needed[kind].difference(references.names(kind)))
        self._needed[kind].add(name)
        return name in self.names(kind)

    def setting(self, name: str) -> dict[str, Any]:
        return self._settings[name] if name in self._settings else self.read(partial(Setting.read, name, {}))

    def put(self, item: Item, old: Item | None, note: str = "", warnings: Iterable[Fault] = ()) -> Change:
        """Have `item` saved in the place of `old`, if it differs."""
        change = Change(item.subject, old.document if old else None, item.document, note, tuple(warnings))
        if change:
            item.version, item.updated_at = old.version + 1 if old else 1, timezone.now()
            self._known[type(item)][item.name.lower()] = item
            self._staged[type(item)].append(item)
            self.names(item.NOUN).add(item.name)
            self._changes.append(change)
        return change

    def remove(self, item: Configured, version: int | None) -> Change:
        """Have `item` deleted, unless something uses it by then."""
        check_version(f'{item.noun} "{item.name}"', item.version, version)
        self.load(type(item), [item.name])
        self.then(partial(references.refuse_if_used, item.noun, item.name))
        self.then(type(item)._base_manager.filter(pk=item.pk).only("pk").delete)
        self._changes.append(Change(item.subject, item.document, None))
        return self._changes[-1]

    def put_setting(self, name: str, change: Change) -> Change:
        if change:
            self._settings[name] = change.after
            self._changes.append(change)
        return change

    def _read_all(self) -> list[Any]:
        return [read() for read in self._reads]

    def _writer(self) -> Callable[[], None]:
        """A function that writes the plan. All that can be done before the lock is taken is done here."""
        # Roles come before the accounts that refer to them.
        models = sorted(self._staged, key=lambda model: any(field.is_relation for field in model._meta.fields))
        statements = [_upsert(model, self._staged[model]) for model in models if self._staged[model]]
        events = [
            self.caller.event("config.changed", subject=change.subject, detail=chain.encode_detail(change.detail))
            for change in self._changes
        ]

        def write() -> None:
            with connection.cursor() as cursor:
                for statement, rows in statements:
                    cursor.executemany(statement, rows)
            for name, value in self._settings.items():
                Setting.write(name, value)
            if events:
                chain.append(events)
                generation.advance()
            for action in self._actions:
                action()

        return write


def try_out(caller: Caller, work: Callable[[Plan], T]) -> T:
    """Return what `work` makes of a new plan, and write nothing."""
    with snapshot():
        return work(Plan(caller))


def carry_out(caller: Caller, work: Callable[[Plan], T], limit: float = LIMIT) -> T:
    """Have `work` fill a plan, write that whole, and return what `work` did. It may be called more than once."""
    attempts, deadline = 0, time.monotonic() + _RETRY_SECONDS
    while attempts < _LEAST_ATTEMPTS or time.monotonic() < deadline:
        attempts += 1
        plan = Plan(caller)
        with snapshot():
            result = work(plan)
            if not (plan._changes or plan._actions):
                return result
            moment, seen = generation.current(), plan._read_all()
        write = plan._writer()
        with write_lock(limit=limit, savepoint=True):
            # Of two plans about the same thing, the first to get here wins, and the other starts again from its result.
            if generation.current() == moment or plan._read_all() == seen:
                write()
                return result
    raise Conflict("others kept changing the same configuration meanwhile, so nothing was saved; try again")


def _upsert(model: type[Configured], items: list[Any]) -> tuple[str, list[list[Any]]]:
    """A statement and its rows. The ORM's bulk calls would build these under the lock, which takes most of their time.

    Of a row that exists, only what an edit can change is written, so a password or a suspension stays as it is.
    """
    quote = connection.ops.quote_name
    fields: list[Any] = [field for field in model._meta.fields if not field.primary_key]
    # A related row may be new too, and then has no id yet.
    places = [
        f"(SELECT id FROM {quote(field.related_model._meta.db_table)} WHERE name = %s)" if field.is_relation else "%s"
        for field in fields
    ]
    edited = {"version", "updated_at", *model.FIELDS, *model.ALSO_WRITTEN}
    updates = [f"{quote(field.column)} = excluded.{quote(field.column)}" for field in fields if field.name in edited]
    statement = (
        f"INSERT INTO {quote(model._meta.db_table)} ({', '.join(quote(field.column) for field in fields)}) "
        f"VALUES ({', '.join(places)}) ON CONFLICT (name) DO UPDATE SET {', '.join(updates)}"
    )

    def stored(item: Any, field: Any) -> Any:
        value = getattr(item, field.name)
        return value.name if field.is_relation else field.get_db_prep_save(value, connection)

    return statement, [[stored(item, field) for field in fields] for item in items]
