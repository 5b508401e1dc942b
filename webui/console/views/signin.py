"""Signing in, with a second factor for those who have one, and signing out."""

from typing import Any

import django_otp
from django.conf import settings
from django.contrib import auth
from django.contrib.auth.forms import AuthenticationForm
from django.contrib.auth.views import LoginView
from django.contrib.sessions.models import Session
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import redirect, render
from django.urls import path, reverse
from django.utils import timezone
from django.utils.http import url_has_allowed_host_and_scheme
from django.views.decorators.http import require_POST

from appliance.access.callers import Caller
from appliance.access.models import Account, Kind
from appliance.audit import batches, chain
from appliance.errors import Invalid, TooMany
from webui.console import authenticator, flows, forms, gate, guesses
from webui.console.pages import FORM, Request, page


class SignInForm(AuthenticationForm):
    error_messages = {**AuthenticationForm.error_messages, "invalid_login": "The name or the password is wrong."}

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, label_suffix="", **options)
        self.fields["username"].label = "Username"


class SignIn(LoginView):
    form_class = SignInForm
    template_name = "console/sign_in.html"

    def post(self, request: HttpRequest, *arguments: Any, **options: Any) -> HttpResponse:
        try:
            with guesses.turn(gate.address(request), guesses.MISSES_BY_ADDRESS):
                return super().post(request, *arguments, **options)
        except TooMany as refusal:
            form = SignInForm(request, initial={"username": request.POST.get("username", "")})
            return self.render_to_response(self.get_context_data(form=form, refusal=refusal), status=429)

    def form_valid(self, form: AuthenticationForm) -> HttpResponse:
        self.request.session.flush()  # Nothing carries over, least of all an earlier second factor.
        batches.delete(Session.objects.filter(expire_date__lt=timezone.now()), "session_data")
        account: Any = form.get_user()
        if not authenticator.device_of(account):
            _record_entry(Caller(account, source=gate.address(self.request)), "password")
        response = super().form_valid(form)
        gate.note_activity(self.request)
        return response

    def form_invalid(self, form: AuthenticationForm) -> HttpResponse:
        locked = getattr(self.request, "axes_locked_out", False)
        # Tries during a lockout are not counted. They cost so little that anyone could fill the trail with them.
        if getattr(self.request, "axes_failures_since_start", None):
            guesses.note_miss(gate.address(self.request))
            name = form.cleaned_data.get("username", "")
            # A name that is nobody's may be a password typed in the wrong field.
            known = Account.objects.filter(kind=Kind.USER, name=name).exists()
            why = "wrong password, or a deactivated user" if known else "no such user"
            _record_failure(name if known else "", self.request, why + ("; now locked out" if locked else ""))
        minutes = int(settings.AXES_COOLOFF_TIME.total_seconds() // 60)
        refusal = f"too many failed attempts; try again in {minutes} minutes, or ask an admin to reset your sign-in"
        context = self.get_context_data(form=form, refusal=refusal if locked else "")
        return self.render_to_response(context, status=429 if locked else 200)


def locked_out(request: HttpRequest, response: HttpResponse, credentials: Any = None) -> HttpResponse:
    """Keep the sign-in form, which explains the lockout, where django-axes would replace it."""
    return response


class CodeForm(forms.Form):
    code = forms.text("Code", required=True, code=True)
    code.widget.attrs.update(autocomplete="one-time-code", autofocus=True)


@page(methods=FORM, stage="second-factor")
def second_factor(request: Request) -> HttpResponseBase:
    account, form = request.caller.account, CodeForm(flows.posted(request))
    if request.user.is_verified() or not authenticator.device_of(account):  # type: ignore[union-attr]
        return redirect(destination(request))

    def verify() -> HttpResponse:
        try:
            device, recovery = authenticator.verify(account, form.cleaned_data["code"])
        except Invalid:
            _record_failure(account.name, request, "wrong code")
            raise
        _record_entry(request.caller, "recovery code" if recovery else "authenticator")
        request.session.cycle_key()
        django_otp.login(request, device)
        return redirect(destination(request))

    return form.attempt(verify) or render(request, "console/second_factor.html", {"form": form}, status=form.status)


@require_POST
def sign_out(request: HttpRequest) -> HttpResponse:
    caller = gate.caller_of(request) if request.user.is_authenticated else None
    auth.logout(request)
    if caller:
        caller.record("signin.ended")
    return redirect("console:sign-in")


def destination(request: HttpRequest) -> str:
    wanted = request.GET.get("next", "")
    is_here = wanted.startswith("/") and url_has_allowed_host_and_scheme(wanted, None)
    return wanted if is_here else reverse("console:overview")


def _record_entry(caller: Caller, means: str) -> None:
    caller.record("signin.ok", detail={"with": means})


def _record_failure(name: str, request: HttpRequest, why: str) -> None:
    chain.record("signin.failed", severity="warning", actor=name, source=gate.address(request), detail={"why": why})


urlpatterns = [
    path("sign-in/", SignIn.as_view(), name="sign-in"),
    path("sign-in/code/", second_factor, name="second-factor"),
    path("sign-out/", sign_out, name="sign-out"),
]
