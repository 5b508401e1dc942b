"""A copy of the database gives nobody an authenticator's codes."""

import base64

import pytest
from django.contrib.sessions.models import Session
from django_otp.oath import totp

from appliance.access.models import Account
from appliance.errors import Conflict
from tests.console.support import PASSWORD, Console, words
from webui.console import authenticator
from webui.console.models import Authenticator


def offered_key(console):
    return base64.b32decode(console.get("account/authenticator/").context["key"].replace(" ", ""))


def enrol(console):
    key = offered_key(console)
    return key, console.post("account/authenticator/", code=f"{totp(key):06}", password=PASSWORD).context["codes"]


def test_the_key_is_stored_sealed(console, settings):
    key, _ = enrol(console)
    stored = Authenticator.objects.get().key
    assert key.hex() not in stored and key not in base64.b64decode(stored.removeprefix("sealed:"))
    assert len(stored) <= Authenticator._meta.get_field("key").max_length
    assert settings.LAYOUT.authenticator_key.stat().st_mode & 0o777 == 0o600
    again = Console()
    again.sign_in("admin")
    again.post("sign-in/code/", code=f"{totp(key, drift=1):06}")
    assert again.is_in()


def test_the_key_is_sealed_while_it_waits_in_the_session(console):
    key = offered_key(console)
    assert key.hex() not in str([session.get_decoded() for session in Session.objects.all()])


def test_a_sealed_key_opens_for_no_other_account(console):
    admin = Account.objects.get(name="admin")
    with pytest.raises(Conflict, match="cannot open"):
        _ = Authenticator(user_id=admin.pk + 1, key=authenticator.new_key(admin)).bin_key


@pytest.mark.parametrize("fault", ["key file lost", "plain key written to the database"])
def test_a_key_that_does_not_open_lets_no_code_in_and_a_recovery_code_works(console, settings, fault):
    key, codes = enrol(console)
    if fault == "key file lost":
        settings.LAYOUT.authenticator_key.unlink()
    else:
        Authenticator.objects.update(key=key.hex())
    again = Console()
    again.sign_in("admin")
    assert "use a recovery code" in words(again.post("sign-in/code/", code=f"{totp(key, drift=1):06}"))
    assert not again.is_in()
    again.post("sign-in/code/", code=codes[0])
    assert again.is_in()
