"""The console through Django's test client, with no browser and no VM."""

import html
import re

from django.test import Client

from appliance.access import accounts
from appliance.access.callers import Caller
from appliance.audit import chain
from appliance.audit.models import Event
from appliance.sandboxes.models import Sandbox

PASSWORD = "correct horse battery"


class Console:
    """Signs in by the form, if it is given a user. Addresses are below /console/."""

    def __init__(self, caller=None, **client):
        self.client = Client(**client)
        if caller:
            if not caller.account.has_usable_password():
                accounts.reset_password(Caller.system(), caller.name, PASSWORD)
                caller.account.refresh_from_db()
            assert self.sign_in(caller.name).status_code == 302

    def sign_in(self, name, password=PASSWORD, **options):
        return self.client.post("/console/sign-in/", {"username": name, "password": password}, **options)

    def get(self, address, headers=None, **query):
        return self.client.get(f"/console/{address}", query or None, headers=headers)

    def post(self, address, headers=None, **fields):
        return self.client.post(f"/console/{address}", fields, headers=headers)

    def fields(self, address):
        """What a browser would send if the form on this page were submitted untouched."""
        return sent_back(self.get(address))

    def form(self, address):
        """The same, with the CSRF token of that one page."""
        page = self.get(address)
        token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', page.content.decode())[1]
        return sent_back(page) | {"csrfmiddlewaretoken": token}

    def is_in(self):
        return self.get("account/").status_code == 200


def sent_back(page):
    """The fields of the form on this page."""
    values = {field.name: field.value() for field in page.context["form"] if field.widget_type != "password"}
    return {name: value for name, value in values.items() if value is not None and value is not False}


def words(response):
    """What a person would read."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", response.content.decode())).split())


def events(kind):
    return list(Event.objects.filter(kind=kind).order_by("id"))


def work_of(caller, kind="task", state="running", **fields):
    sizes = {"vcpus": 1, "memory_mib": 512, "disk_mib": 2048, "timeout": 600}
    given = {"image": "base", "profile": "none", "command": ["true"], **sizes, **fields}
    work = Sandbox.objects.create(kind=kind, state=state, owner=caller.account, owner_name=caller.name, **given)
    caller.record(f"{kind}.submitted" if kind == "task" else "sandbox.created", **work.event_fields)
    return work


def request_by(work, host, verdict="allowed", path="/", **fields):
    place = {"method": "GET", "scheme": "https", "host": host, "port": 443, "path": path}
    decision = {"verdict": verdict, "reason": "not_allowed" if verdict == "denied" else ""}
    return chain.record("egress.request", actor=work.owner_name, **work.event_fields, **place | decision | fields)
