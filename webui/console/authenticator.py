"""A person's second factor: one TOTP device, and recovery codes that each work once."""

import hashlib
import re
import secrets
from typing import Any

from axes.utils import reset as reset_lockout
from django_otp.models import Device
from django_otp.oath import TOTP
from django_otp.plugins.otp_static.models import StaticDevice, StaticToken

from appliance.access.callers import Caller, service
from appliance.access.models import Account
from appliance.errors import Conflict, Invalid, TooMany
from appliance.site import sections
from appliance.store.transactions import write_lock
from webui.console import sealed_keys
from webui.console.models import Authenticator

RECOVERY_CODES = 10
_WRONG = "that code is wrong, or was used already"


def device_of(account: Account) -> Authenticator | None:
    return Authenticator.objects.filter(user=account, confirmed=True).first()


def having_one(accounts: list[Account]) -> set[int]:
    return set(Authenticator.objects.filter(user__in=accounts, confirmed=True).values_list("user", flat=True))


def codes_left(account: Account) -> int:
    return StaticToken.objects.filter(device__user=account).count()


def is_required() -> bool:
    return sections.read("sign_in")["require_totp"]


def new_key(account: Account) -> str:
    """Return a fresh key, sealed, since the session that holds it until it is confirmed is in the database too."""
    return sealed_keys.seal(secrets.token_bytes(20), account.pk)


def draft(account: Account, key: str) -> Authenticator:
    return Authenticator(user=account, name="authenticator", key=key)


@service
def enable(caller: Caller, key: str, code: str) -> tuple[Authenticator, list[str]]:
    """Keep `key`, once `code` shows that an app has it. Returns the recovery codes too."""
    if device_of(caller.account):
        raise Conflict("you have an authenticator already; remove it first")
    device = draft(caller.account, key)
    clock, digits = TOTP(device.bin_key), _bare(code)
    if not re.fullmatch("[0-9]{6}", digits) or not clock.verify(int(digits), device.tolerance):
        raise Invalid("that code is wrong; check that the clocks of your device and the appliance agree", field="code")
    device.last_t = clock.t()
    device.save()
    caller.record("authenticator.enabled", subject=caller.account.subject)
    return device, _new_codes(caller.account)


@service
def disable(caller: Caller) -> None:
    _forget(caller.account)
    caller.record("authenticator.removed", severity="warning", subject=caller.account.subject)


@service
def renew_codes(caller: Caller) -> list[str]:
    if not device_of(caller.account):
        raise Conflict("recovery codes go with an authenticator; set one up first")
    caller.record("authenticator.codes_renewed", subject=caller.account.subject)
    return _new_codes(caller.account)


def verify(account: Account, code: str) -> tuple[Device, bool]:
    """Return the authenticator if `code` is right, and whether it was a recovery code. Each miss doubles a wait."""
    code = _bare(code)
    recovery = not re.fullmatch("[0-9]{6}", code)
    with write_lock(savepoint=True):  # Of two requests with one code, only the first passes.
        device = device_of(account)
        checker = StaticDevice.objects.filter(user=account).first() if recovery else device
        if checker and not checker.verify_is_allowed()[0]:
            raise TooMany("too many wrong codes; wait a little and try again", field="code")
        right = checker and checker.verify_token(_digest(code) if recovery else code)
    if not (device and right):
        raise Invalid(_WRONG, field="code")
    return device, recovery


def start_afresh(account: Account, **_: Any) -> None:
    """Clear the account's lockout and authenticator after a reset, so that the new password alone signs in."""
    _forget(account)
    reset_lockout(username=account.name)


def _forget(account: Account) -> None:
    Authenticator.objects.filter(user=account).delete()
    StaticDevice.objects.filter(user=account).delete()


def _new_codes(account: Account) -> list[str]:
    StaticDevice.objects.filter(user=account).delete()
    device = StaticDevice.objects.create(user=account, name="recovery codes")
    codes = ["-".join(_letters() for _ in range(3)) for _ in range(RECOVERY_CODES)]
    StaticToken.objects.bulk_create(StaticToken(device=device, token=_digest(_bare(code))) for code in codes)
    return codes


def _letters() -> str:
    return "".join(secrets.choice("abcdefghjkmnpqrstuvwxyz23456789") for _ in range(4))


def _bare(code: str) -> str:
    return re.sub(r"[\s-]", "", code).lower()


def _digest(code: str) -> str:
    """Hash a code for storage, cut to the width of django-otp's column."""
    return hashlib.sha256(code.encode()).hexdigest()[:16]
