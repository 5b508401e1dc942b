"""Routes for tokens."""

from typing import Any

from django.urls import path

from appliance import schemas
from appliance.access import tokens
from appliance.access.models import Token
from appliance.schemas import STRING, TIME
from webui.api.base import PAGE_QUERY, Request, Response, View, describe, page, page_of

_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("id", "account", "label", "created_by"), STRING),
    "state": {"type": "string", "enum": ["active", "expired", "revoked"]},
    "refused": {**STRING, "description": "Why an active token does not work while its account is barred, or empty."},
    "created_at": TIME,
    **dict.fromkeys(("expires_at", "last_used_at", "revoked_at"), schemas.nullable(TIME)),
}
TOKEN = schemas.complete(_FIELDS)
FILTERS = {"account": schemas.NAME, **PAGE_QUERY}


def show(token: Token) -> dict[str, Any]:
    return {**{name: getattr(token, name) for name in _FIELDS}, "account": token.account.name}


class Tokens(View):
    @describe("List tokens", query=FILTERS, reply=page_of(TOKEN))
    def get(self, request: Request) -> Response:
        """Without `config.view` or `access.manage`, only your own."""
        query = self.query(FILTERS)
        return page(request, query, tokens.visible(request.caller, query.get("account", "")), show, "id")

    @describe("Create a token", body=tokens.SCHEMA, reply=schemas.complete({**_FIELDS, "token": STRING}), status=201)
    def post(self, request: Request) -> Response:
        """The reply is the only place where `token` is ever shown."""
        body = self.body(tokens.SCHEMA)
        token, text = tokens.create(request.caller, body.pop("account"), **body)
        return Response({**show(token), "token": text}, status=201)


class OneToken(View):
    @describe("Read one token's record", reply=TOKEN)
    def get(self, request: Request, id: str) -> Response:
        return Response(show(tokens.get(request.caller, id)))


class Revoke(View):
    @describe("Revoke a token", reply=TOKEN)
    def post(self, request: Request, id: str) -> Response:
        """Its open streams end. Its record stays, as events refer to it."""
        return Response(show(tokens.revoke(request.caller, id)))


urlpatterns = [
    path("tokens/", Tokens.as_view()),
    path("tokens/<str:id>/", OneToken.as_view()),
    path("tokens/<str:id>/revoke/", Revoke.as_view()),
]
