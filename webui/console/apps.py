"""Ties the console's own guards of a sign-in to what happens to an account."""

from django.apps import AppConfig
from django.db.models.signals import post_save


class Console(AppConfig):
    name = "webui.console"

    def ready(self) -> None:
        from appliance.access import accounts
        from webui.console import authenticator, gate

        accounts.sign_in_reset.connect(authenticator.start_afresh)
        post_save.connect(gate.end_sessions_if_deactivated, "access.Account")
