"""Lets go of the rows that refer to an account in short transactions, since a long history would stall all egress."""

import time
from collections.abc import Iterator
from typing import Any

from django.db import models

from appliance.access.models import Account
from appliance.store.transactions import LIMIT, write_lock

_AT_ONCE = 10  # A task's row can have a megabyte, and all of it is written again.


def are_many(account: Account) -> bool:
    return any(rows[_AT_ONCE:].exists() for rows, _ in _referring(account))


def release(account: Account) -> None:
    """Do to those rows what deleting the account would."""
    for rows, relation in _referring(account):
        left = list(rows.values_list("pk", flat=True))
        while left:
            with write_lock():
                deadline = time.monotonic() + LIMIT / 5
                while left and time.monotonic() < deadline:
                    batch = rows.model._base_manager.filter(pk__in=left[-_AT_ONCE:])
                    del left[-_AT_ONCE:]
                    if relation.on_delete is models.CASCADE:
                        batch.delete()
                    else:
                        batch.update(**{relation.field.name: None})


def _referring(account: Account) -> Iterator[tuple[models.QuerySet[Any], Any]]:
    relations: Any = Account._meta.get_fields(include_hidden=True)
    for relation in relations:
        if getattr(relation, "on_delete", None) in (models.CASCADE, models.SET_NULL):
            yield relation.related_model._base_manager.filter(**{relation.field.name: account}).order_by(), relation
