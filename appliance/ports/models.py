"""The credentials that open a sandbox's ports. Only their hashes are stored, so checking one takes no key."""

from django.conf import settings
from django.db import models
from django.utils import timezone

from appliance.sandboxes.models import Sandbox, new_id


class TrafficToken(models.Model):
    """Opens every port of one sandbox, for as long as the API token that asked for it is valid."""

    digest = models.CharField(primary_key=True, max_length=64)
    sandbox = models.ForeignKey(Sandbox, on_delete=models.CASCADE, related_name="+")
    token_id = models.CharField(max_length=64)

    def __str__(self) -> str:
        return f"a traffic token of {self.token_id}"


class Link(models.Model):
    """Opens one port in a browser until it expires."""

    id = models.CharField(primary_key=True, max_length=20, default=new_id)
    digest = models.CharField(unique=True, max_length=64)
    sandbox = models.ForeignKey(Sandbox, on_delete=models.CASCADE, related_name="+")
    port = models.IntegerField()
    signed_in = models.BooleanField(default=False)  # Whether its visitors must be signed in to the console.
    token_id = models.CharField(max_length=64, blank=True)  # The API token that made it, if one did.
    created_at = models.DateTimeField(default=timezone.now)
    expires_at = models.DateTimeField()

    def __str__(self) -> str:
        return self.id


class LinkSession(models.Model):
    """One signed-in person's use of a link. Its secret is first a ticket in a URL, and then a cookie."""

    digest = models.CharField(unique=True, max_length=64)
    link = models.ForeignKey(Link, on_delete=models.CASCADE, related_name="+")
    account = models.ForeignKey(settings.AUTH_USER_MODEL, on_delete=models.CASCADE, related_name="+")
    is_ticket = models.BooleanField(default=True)
    expires_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"a session of link {self.link_id}"
