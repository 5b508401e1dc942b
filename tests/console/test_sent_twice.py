"""A form that is sent twice acts once."""

import base64
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import Client
from django_otp.oath import totp

from appliance.access.models import Account, Token
from appliance.audit.models import Event
from appliance.sandboxes import submission
from appliance.sandboxes.models import Sandbox
from tests.accounts import make_caller
from tests.console.support import PASSWORD, words, work_of
from webui.console import authenticator, resubmission

WISH = {"profile": "none", "image": "base"}
FORMS = {
    "users/colleague/reset/": {},
    "users/_new/": {"name": "newcomer", "role": "auditor"},
    "agents/_new/": {"name": "new-bot", "role": "coder"},
    "account/tokens/new/admin/": {},
    "tasks/_new/": {**WISH, "command": "true"},
    "sandboxes/_new/": {**WISH, "on_timeout": "destroy"},
    "sandboxes/{sandbox}/fork/": {},
    "secrets/llm-key/rotate/": {"value": "sk-a-new-and-long-value"},
    "settings/retention/": {"output_days": 3},
    "agents/ci-bot/delete/": {},
}


@pytest.mark.parametrize("address", FORMS)
def test_the_second_copy_changes_nothing_and_says_so(console, admin, agent, base_image, address):
    make_caller("colleague", "auditor", "user")
    place = address.format(sandbox=work_of(admin, "sandbox", image_digest=base_image.digest).id)
    fields, before = console.form(place) | FORMS[address], Event.objects.count()
    console.post(place, **fields)
    after = Event.objects.count()
    again = console.client.post(f"/console/{place}", fields, follow=True)
    assert before < after == Event.objects.count()
    assert again.status_code == 200 and "had been sent already" in words(again)


def test_a_password_that_was_copied_still_holds_and_is_not_shown_again(console):
    make_caller("colleague", "auditor", "user")
    fields = console.form("users/colleague/reset/")
    password = console.post("users/colleague/reset/", **fields).context["password"]
    again = console.client.post("/console/users/colleague/reset/", fields, follow=True)
    assert "still holds" in words(again) and password not in words(again)
    assert password not in str(dict(console.client.session))
    assert Account.objects.get(name="colleague").check_password(password)


def test_recovery_codes_that_were_copied_still_hold(console, admin):
    key = base64.b32decode(console.get("account/authenticator/").context["key"].replace(" ", ""))
    console.post("account/authenticator/", password=PASSWORD, code=f"{totp(key):06}")
    fields = console.form("account/authenticator/codes/") | {"password": PASSWORD}
    codes = console.post("account/authenticator/codes/", **fields).context["codes"]
    assert console.post("account/authenticator/codes/", **fields).url == "/console/account/"
    assert authenticator.verify(admin.account, codes[0])[1]


def test_a_form_that_is_opened_again_or_filled_in_otherwise_acts_again(console, base_image):
    fields = console.form("tasks/_new/") | FORMS["tasks/_new/"]
    for content in (b"one", b"one", b"two"):
        console.post("tasks/_new/", **fields, attached=[SimpleUploadedFile("in.txt", content)])
    assert [task.inputs.get().upload.path.read_bytes() for task in Sandbox.objects.order_by("pk")] == [b"one", b"two"]
    for _ in range(2):
        console.post("tasks/_new/", **console.form("tasks/_new/") | FORMS["tasks/_new/"])
    assert Sandbox.objects.count() == 4


def test_a_form_that_was_refused_can_be_sent_again(console, base_image):
    fields = console.form("tasks/_new/") | FORMS["tasks/_new/"]
    base_image.delete()
    assert "no image" in words(console.post("tasks/_new/", **fields))
    base_image.save()
    console.post("tasks/_new/", **fields)
    assert Sandbox.objects.count() == 1


def test_a_session_remembers_only_its_latest_forms(console, monkeypatch):
    monkeypatch.setattr(resubmission, "REMEMBERED", 2)
    before = Token.objects.count()
    for _ in range(3):
        fields = console.form("account/tokens/new/admin/")
        console.post("account/tokens/new/admin/", **fields)
    console.post("account/tokens/new/admin/", **fields)
    assert len(console.client.session[resubmission.SENT]) == 2 and Token.objects.count() == before + 3


@pytest.mark.django_db(transaction=True)
def test_a_copy_that_arrives_while_the_first_is_acting_waits_for_it(console, base_image, monkeypatch):
    fields, submit, both = console.form("tasks/_new/") | FORMS["tasks/_new/"], submission.submit, threading.Barrier(2)

    def slowly(*arguments):
        with pytest.raises(threading.BrokenBarrierError):
            both.wait(0.5)
        return submit(*arguments)

    def send(_):
        browser = Client()
        browser.cookies = console.client.cookies
        return browser.post("/console/tasks/_new/", fields).url

    monkeypatch.setattr(submission, "submit", slowly)
    with ThreadPoolExecutor() as pool:
        assert set(pool.map(send, range(2))) == {f"/console/tasks/{Sandbox.objects.get().id}/"}
