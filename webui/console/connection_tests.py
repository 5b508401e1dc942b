"""The card with a Test button, which the pages of a secret and of the proxy share."""

from collections.abc import Callable

from django.http import HttpResponseBase

from appliance.egress.connection_tests import Outcome
from webui.console import forms
from webui.console.pages import Request, show
from webui.streams import slot


class OfSecret(forms.Form):
    HELP = "Makes one real GET with this secret, and records it. The reply's body is not shown."

    url = forms.text("URL", example="https://llm.corp.example/v1/models", code=True)


class OfProxy(forms.Form):
    HELP = "Makes one real GET through the saved proxy, and records it. With no URL, it only tries the login."

    url = forms.text("URL", example="https://example.org/", code=True)


def run(request: Request, test: Callable[[str], Outcome]) -> HttpResponseBase:
    form = OfSecret(request.POST)
    with slot(request.caller):
        outcome = form.attempt(lambda: test(form.cleaned_data["url"]))
    return show(request, "parts/tested", form=form, outcome=outcome)
