"""Tells `references` which profiles and secrets exist, and what in this app uses them."""

from django.apps import AppConfig


class EgressConfig(AppConfig):
    name = "appliance.egress"

    def ready(self) -> None:
        from appliance.access import references
        from appliance.egress import grants, own_secrets, profiles, secrets

        references.provide("profile", grants.profile_names)
        references.provide("secret", grants.secret_names)
        references.provide(references.OWN_SECRET, own_secrets.names)
        references.register(own_secrets.uses)
        references.register(profiles.uses)
        references.register(secrets.uses)
