"""Keeps the console's cookies apart from those that a guest's page on a sibling name can plant."""

from django.conf import settings
from django.contrib.messages.storage import cookie, fallback, session


class _MessageCookie(cookie.CookieStorage):
    cookie_name = f"{settings.COOKIE_PREFIX}messages"


class MessageStorage(fallback.FallbackStorage):
    storage_classes = (_MessageCookie, session.SessionStorage)


def ascii_only(header: str) -> str:
    """Leave out the cookies that are not ASCII.

    Django strips Unicode spaces from a name. A browser does not, so it lets any page set such a `__Host-` cookie.
    """
    return ";".join(one for one in header.split(";") if one.isascii() and one.isprintable())
