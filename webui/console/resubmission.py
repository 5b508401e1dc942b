"""Makes a form act once, however often a reload, the back button or a double click sends it.

Django masks the CSRF token afresh for each page, so that token and the fields together identify one filled-in form.
The session remembers those that have acted, and where each led.
"""

import json
import threading
from collections.abc import Callable
from hashlib import sha256
from typing import Any
from weakref import WeakValueDictionary

from django.contrib import messages
from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import redirect
from django.utils.crypto import salted_hmac

from webui.console import gate

SENT = "sent_forms"
REMEMBERED = 100
_REPEATED = "That form had been sent already, so nothing was done a second time."
_SHOWN = "What it showed still holds, and cannot be shown again. If you did not copy it, replace it."

_locks: WeakValueDictionary[str, Any] = WeakValueDictionary()
_locks_guard = threading.Lock()


def once(request: HttpRequest, view: Callable[[], HttpResponseBase]) -> HttpResponseBase:
    """Call `view`, unless this form has acted already. One that was refused or only previewed may be sent again."""
    if "csrfmiddlewaretoken" not in request.POST:
        return view()
    key = _fingerprint(request)
    with _locks_guard:
        lock = _locks.setdefault(key, threading.Lock())
    with lock:  # A second copy waits here, and then reads what the first has stored.
        if earlier := gate.stored_session(request).get(SENT, {}).get(key):
            messages.info(request, f"{_REPEATED} {_SHOWN}" if earlier["shown"] else _REPEATED)
            return redirect(earlier["onward"])
        response = view()
        if onward := response.get("Location") or getattr(response, "onward", ""):
            outcome = {"onward": onward, "shown": not response.has_header("Location")}
            gate.update_session(request, SENT, lambda sent: dict([*(sent or {}).items(), (key, outcome)][-REMEMBERED:]))
        return response


def _fingerprint(request: HttpRequest) -> str:
    """Hash the form with the site's key, because its fields may hold a password."""
    files = []
    for field in request.FILES:
        for file in request.FILES.getlist(field):
            files.append([field, file.name, sha256(b"".join(file.chunks())).hexdigest()])
    form = json.dumps([request.get_full_path(), sorted(request.POST.lists()), files])
    return salted_hmac(__name__, form, algorithm="sha256").hexdigest()[:32]
