"""Passwords, lockout, the second factor and idle expiry."""

import base64
import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from axes.models import AccessAttempt
from django.db.models import F
from django_otp.oath import totp
from django_otp.plugins.otp_static.models import StaticToken

from appliance.access import accounts
from appliance.site import sections
from tests.console.support import PASSWORD, Console, events, words
from tests.machines.launchers import eventually
from webui.console import guesses

POLL = {"HX-Request": "true"}


def enrol(console):
    """Set up an authenticator as a person would. Returns its key and the recovery codes."""
    key = base64.b32decode(console.get("account/authenticator/").context["key"].replace(" ", ""))
    return key, console.post("account/authenticator/", code=f"{totp(key):06}", password=PASSWORD).context["codes"]


def idle_for(console, seconds):
    session = console.client.session
    session["seen"] = time.time() - seconds
    session.save()


def test_the_first_admins_generated_password_works_as_it_is(db):
    password, _ = accounts.ensure_admin()
    console = Console()
    assert console.sign_in("admin", password).url == "/console/"
    assert "Your first task" in words(console.get(""))
    assert [(event.actor, event.source) for event in events("signin.ok")] == [("admin", "127.0.0.1")]


@pytest.mark.parametrize(("asked", "reached"), [("/console/audit/?host=a", None), ("//other.example/", "/console/")])
def test_sign_in_leads_back_only_to_this_site(console, asked, reached):
    fields = {"username": "admin", "password": PASSWORD, "next": asked}
    assert Console().post("sign-in/", **fields).url == (reached or asked)
    assert console.get("sign-in/code/", next=asked).url == (reached or asked)


def test_five_failures_lock_that_name_at_that_address_for_a_while(console):
    guesser = Console()
    assert [guesser.sign_in("admin", "wrong").status_code for _ in range(5)] == [200] * 4 + [429]
    assert "Too many failed attempts" in words(guesser.sign_in("admin"))
    assert not guesser.is_in()
    assert [event.actor for event in events("signin.failed")] == ["admin"] * 5
    assert Console().sign_in("admin", REMOTE_ADDR="127.0.0.2").status_code == 302

    AccessAttempt.objects.update(attempt_time=F("attempt_time") - timedelta(minutes=16))
    assert guesser.sign_in("admin").status_code == 302


def test_one_address_cannot_try_name_after_name(console):
    guesser = Console()
    statuses = [guesser.sign_in(f"name-{number}").status_code for number in range(guesses.MISSES_BY_ADDRESS + 2)]
    assert statuses == [200] * guesses.MISSES_BY_ADDRESS + [429] * 2
    assert len(events("signin.failed")) == guesses.MISSES_BY_ADDRESS


def test_tries_side_by_side_take_turns_and_only_a_few_wait():
    def attempt():
        with guesses.turn("somebody", 2):
            guesses.note_miss("somebody")

    with ThreadPoolExecutor(10) as pool, guesses.turn("somebody", 2):
        tries = [pool.submit(attempt) for _ in range(10)]
        eventually(lambda: sum(one.done() for one in tries) == 10 - guesses.MOST_WAITING)
    assert [one.exception() for one in tries].count(None) == 2


def test_a_browser_left_open_cannot_guess_the_password_or_add_an_authenticator(console):
    statuses = [console.post("account/authenticator/", code="0", password="guess").status_code for _ in range(6)]
    assert statuses == [200] * 5 + [429] and len(events("signin.failed")) == 5
    assert console.post("account/", old=PASSWORD, password="a" * 20, again="a" * 20).status_code == 429


def test_a_password_typed_as_the_name_is_not_recorded(console):
    Console().sign_in(PASSWORD, "admin")
    (event,) = events("signin.failed")
    assert PASSWORD not in str(event.document)


def test_a_reset_ends_sessions_the_lockout_and_the_authenticator(console, operator):
    theirs = Console(operator)
    enrol(theirs)
    for _ in range(5):
        Console().sign_in("operator", "wrong")
    password = console.post("users/operator/reset/").context["password"]
    assert not theirs.is_in()
    theirs.sign_in("operator", password)
    assert theirs.is_in()


def test_deactivation_ends_a_session_and_an_agent_never_has_one(console, operator, agent):
    theirs = Console(operator)
    console.post("users/operator/deactivate/", version=1)
    assert not theirs.is_in()
    assert theirs.sign_in("operator").status_code == 200
    console.post("users/operator/reactivate/", version=2)
    assert not theirs.is_in()
    assert Console().sign_in(agent.name, agent.token).status_code == 200


@pytest.mark.parametrize("weak", ["short", "123456789012345", "qwertyuiop123", "administrator"])
def test_weak_passwords_are_refused(console, weak):
    page = console.post("account/", old=PASSWORD, password=weak, again=weak)
    assert list(page.context["form"].errors) == ["password"]
    assert PASSWORD not in page.content.decode()


def test_a_new_password_keeps_this_session_and_ends_the_others(console, admin):
    other, new = Console(admin), "a quite different phrase"
    assert "current password is wrong" in words(console.post("account/", old="no", password=new, again=new))
    assert "differ" in words(console.post("account/", old=PASSWORD, password=new, again=new + "!"))
    console.post("account/", old=PASSWORD, password=new, again=new)
    assert console.is_in() and not other.is_in()
    assert other.sign_in("admin", new).status_code == 302


def test_with_an_authenticator_the_password_alone_opens_nothing(console, admin):
    key, _ = enrol(console)
    second = Console(admin)
    for address in ("", "users/", "account/", "account/authenticator/", "account/authenticator/remove/"):
        assert second.get(address).url.startswith("/console/sign-in/code/")
    assert second.post("settings/lockdown/").url == "/console/sign-in/code/"
    assert not events("lockdown.set") and len(events("signin.ok")) == 1

    code = f"{totp(key, drift=1):06}"
    second.post("sign-in/code/", code=code)
    assert second.is_in()
    assert events("signin.ok")[-1].detail == {"with": "authenticator"}

    third = Console(admin)
    assert "used already" in words(third.post("sign-in/code/", code=code))
    assert not third.is_in()


def test_guessing_codes_is_slowed_down(console, admin, settings):
    settings.OTP_TOTP_THROTTLE_FACTOR = 600
    key, _ = enrol(console)
    guesser = Console(admin)
    guesser.post("sign-in/code/", code=f"{totp(key, drift=50):06}")
    assert guesser.post("sign-in/code/", code=f"{totp(key, drift=1):06}").status_code == 429
    assert not guesser.is_in()


def test_a_recovery_code_works_once_and_is_not_stored(console, admin):
    _, codes = enrol(console)
    stored = " ".join(StaticToken.objects.values_list("token", flat=True))
    assert len(codes) == 10 and not any(code.replace("-", "") in stored for code in codes)
    for works in (True, False):
        other = Console(admin)
        other.post("sign-in/code/", code=codes[0].upper())
        assert other.is_in() == works


def test_a_wrong_code_sets_nothing_up_and_removal_takes_the_password(console):
    assert "wrong" in words(console.post("account/authenticator/", code="12345x", password=PASSWORD))
    enrol(console)
    console.post("account/authenticator/remove/", password="wrong")
    assert console.get("account/").context["device"]
    console.post("account/authenticator/remove/", password=PASSWORD)
    assert not console.get("account/").context["device"]


def test_a_site_can_require_an_authenticator(console, system):
    sections.save(system, "sign_in", {"require_totp": True})
    assert console.get("tasks/").url.startswith("/console/account/authenticator/")
    assert console.get("sign-in/code/").url.startswith("/console/account/authenticator/")
    enrol(console)
    assert console.get("tasks/").status_code == 200


def test_an_idle_session_ends_and_a_page_that_refreshes_itself_does_not_keep_it(console, system):
    idle_for(console, 25 * 60)
    console.get("", POLL)
    sections.save(system, "sign_in", {"idle_minutes": 20})
    assert console.get("", POLL)["HX-Redirect"] == "/console/sign-in/"
    assert "idle" in words(console.get("sign-in/"))
    assert not console.is_in()


def test_using_the_console_keeps_a_session(console, system):
    idle_for(console, 25 * 60)
    console.get("")
    sections.save(system, "sign_in", {"idle_minutes": 20})
    assert console.is_in()


def test_a_form_from_elsewhere_is_refused(console):
    console.client.handler.enforce_csrf_checks = True
    assert console.post("settings/lockdown/").status_code == 403
    assert console.post("sign-out/").status_code == 403
    token = re.search(r'csrfmiddlewaretoken" value="(\w+)', console.get("").content.decode())[1]
    foreign = {"Origin": "http://other.example"}
    assert console.post("settings/lockdown/", foreign, csrfmiddlewaretoken=token).status_code == 403
    assert not events("lockdown.set")
    assert console.post("sign-out/", csrfmiddlewaretoken=token).status_code == 302
    assert not console.is_in()
