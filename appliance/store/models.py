"""Single values that the processes share."""

from typing import Any

from django.db import models


class Setting(models.Model):
    """A named JSON value: a section of the site's settings, a cursor, a counter."""

    name = models.CharField(primary_key=True, max_length=64)
    value = models.JSONField()

    @classmethod
    def read(cls, name: str, default: Any = None) -> Any:
        found = cls.objects.filter(name=name).values_list("value", flat=True)[:1]
        return next(iter(found), default)

    @classmethod
    def write(cls, name: str, value: Any) -> None:
        if not cls.objects.filter(name=name).update(value=value):
            cls.objects.create(name=name, value=value)
