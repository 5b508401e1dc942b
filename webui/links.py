"""Gives the URL of a link to a port, for the API and the console."""

from django.http import HttpRequest
from django.urls import reverse

from appliance.environment import host_settings
from appliance.ports import links
from appliance.ports.models import Link


def address_of(request: HttpRequest, link: Link, key: str) -> str:
    """A link for signed-in visitors leads to the console first. Its key is in the query, which nginx does not log."""
    if not link.signed_in:
        return links.entry_url(link, key)
    page = f"{reverse('console:visit')}?key={key}"
    if not (host_settings.HTTPS and host_settings.PUBLIC_NAME):
        return request.build_absolute_uri(page)
    port = "" if host_settings.PUBLIC_PORT == 443 else f":{host_settings.PUBLIC_PORT}"
    return f"https://{host_settings.PUBLIC_NAME}{port}{page}"
