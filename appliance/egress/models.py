"""Profiles and secrets. Hosts, trusted CAs, mirrors and the lockdown are single values in `store.Setting`."""

from functools import cached_property

from django.db import models

from appliance import policy
from appliance.access.models import Configured


class Profile(Configured):
    """A profile that an admin wrote. The built-in ones have no row. Rules are kept in their normal spelling."""

    NOUN = "profile"
    FIELDS = ("description", "include", "allow", "deny", "mute", "networks", "stop_after_denials", "env")

    include = models.JSONField(default=list)
    allow = models.JSONField(default=list)
    deny = models.JSONField(default=list)
    mute = models.JSONField(default=list)
    networks = models.JSONField(default=list)
    stop_after_denials = models.IntegerField(null=True)
    env = models.JSONField(default=dict)

    @property
    def built_in(self) -> bool:
        return self.name in BUILT_IN_PROFILES

    @cached_property
    def compiled(self) -> policy.Profile:
        """Its own lists, without those that it includes. Raises Invalid."""
        return policy.compile_profile(self.allow, self.deny, self.mute, self.networks)


BUILT_IN_PROFILES = {
    "none": "No egress",
    "registries": "Read-only access to the site's mirrors",
    "public": "Any host at a public address, by HTTP or HTTPS",
}


class Secret(Configured):
    NOUN = "secret"
    FIELDS = ("description", "auth", "send_to", "env")
    ALSO_WRITTEN = ("sealed", "value_set_at", "value_set_by")

    auth = models.CharField(max_length=300, default="bearer")
    send_to = models.JSONField(default=list)
    env = models.CharField(max_length=128, blank=True)
    sealed = models.BinaryField(default=b"")  # Only the gateway can open it. Empty while there is no value.
    value_set_at = models.DateTimeField(null=True)
    value_set_by = models.CharField(max_length=64, blank=True)

    @property
    def has_value(self) -> bool:
        return bool(self.sealed)
