"""The form of a secret, which has only the fields of the kind that was chosen."""

from typing import Any

from django import forms as django_forms

from appliance.egress.models import Secret
from appliance.policy.auth import FIELDS, KINDS
from webui.console import flows, forms
from webui.console.pages import Request

# The kinds that share a form, with its tab's title.
TABS = {
    "bearer": "Key or password",
    "oauth2": "OAuth2",
    "registry": "Registry",
    "aws": "AWS or S3",
    "mtls": "Certificate",
}
_SCHEMES = {"bearer": "Bearer token", "basic": "Basic, with a username", "header": "A header that I name"}
_SEALED = "It is sealed to the gateway's key, and never shown again."


class _NotEchoed(django_forms.Textarea):
    def format_value(self, value: Any) -> str:
        return ""


def value_field(kind: str, label: str = "") -> Any:
    if kind == "mtls":  # A password field would drop the line breaks.
        help_text = f"The PEM text of the certificate, its chain and its key. {_SEALED}"
        widget = _NotEchoed({**forms.CODE, "rows": 6})
        return django_forms.CharField(label=label or "Certificate and key", help_text=help_text, widget=widget)
    usual = {"oauth2": "Client secret", "registry": "Password", "aws": "Secret access key"}.get(kind, "Value")
    return forms.secret(label or usual, _SEALED)


def _fields(tab: str) -> dict[str, Any]:
    token_url = "https://id.corp.example/oauth/token"
    return {
        "bearer": {
            "scheme": forms.choice("Sent as"),
            "auth_name": forms.text("Username or header", "Not needed for a bearer token.", code=True),
        },
        "oauth2": {
            "token_url": forms.text("Token URL", "", token_url, required=True, code=True),
            "client_id": forms.text("Client ID", required=True, code=True),
            "scope": forms.text("Scopes", "Optional. Separated by spaces.", code=True),
            "audience": forms.text("Audience", "Only where the server wants one.", code=True),
        },
        "registry": {
            "auth_name": forms.text("Username", required=True, code=True),
            "token_url": forms.text("Token URL", "Only if its token server is on another host.", token_url, code=True),
        },
        "aws": {
            "auth_name": forms.text("Access key ID", required=True, code=True),
            "region": forms.text("Region", example="eu-west-1", required=True, code=True),
            "service": forms.text("Service", example="s3", required=True, code=True),
        },
        "mtls": {},
    }[tab]


class SecretForm(flows.Named):
    PLACES = {"auth": "auth_name"}

    send_to = forms.Lines(
        "Send to", "The only places that get it, one rule to a line.", "https://llm.corp.example/v1/", required=True
    )
    env = forms.text(
        "Placeholder variable",
        "For clients that insist on a key: it gets a worthless one.",
        "OPENAI_API_KEY",
        code=True,
    )
    session = forms.switch("Keep the host's cookies", "The gateway holds them for each sandbox, which never sees them.")

    def __init__(self, request: Request, secret: Secret | None) -> None:
        kind = request.GET.get("kind") or (secret.auth.partition(":")[0] if secret else "")
        self.tab = kind if kind in TABS else "bearer"
        super().__init__(request, secret)
        own = _fields(self.tab)
        self.fields.update(own, value=value_field(self.tab))
        self.own_fields = [self[name] for name in own]
        if self.tab == "bearer":
            self.offer("scheme", _SCHEMES)
        if secret:
            self.fields["value"].required = False
            self.fields["value"].help_text = "Needed if you change where or how it is sent. Else leave it empty."

    def spread(self, document: dict[str, Any]) -> dict[str, Any]:
        scheme, _, name = document.get("auth", "bearer").partition(":")
        return {**document, "scheme": scheme, "auth_name": name}

    def clean(self) -> None:
        if self.cleaned_data.get("scheme") == "bearer" and self.is_typed("auth_name"):
            self.add_error("auth_name", 'a bearer token has no username or header; change "Sent as", or empty this')

    def to_enter_again(self) -> list[str]:
        value = self["value"]
        lost = self.tab == "mtls" and value.data and not (value.field.required and self.errors)
        return [str(value.label)] if lost else super().to_enter_again()

    def document(self) -> dict[str, Any]:
        typed = self.cleaned_data
        kind = typed.get("scheme", self.tab)
        auth = f"{kind}:{typed['auth_name']}" if ":" in KINDS[kind] else kind
        names = ("description", "send_to", "env", "session", *FIELDS.get(kind, ()))
        return {"auth": auth, **{name: typed[name] for name in names}}
