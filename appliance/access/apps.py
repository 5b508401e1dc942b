"""Keeps the built-in roles in the database, and tells `references` what roles and accounts use."""

from typing import Any

from django.apps import AppConfig
from django.db.models.signals import post_migrate


class AccessConfig(AppConfig):
    name = "appliance.access"

    def ready(self) -> None:
        from appliance.access import references, roles

        post_migrate.connect(_install_roles, sender=self)
        references.register(roles.uses)


def _install_roles(**_: Any) -> None:
    from appliance.access import roles

    roles.install_built_in()
