"""Routes for tokens."""

from django.urls import path
from rest_framework.serializers import CharField, ChoiceField

from appliance import schemas
from appliance.access import tokens
from appliance.access.models import Token
from webui.api.base import PAGE_QUERY, Request, Response, View, describe, page
from webui.api.replies import ModelReply

FILTERS = {"account": schemas.NAME, **PAGE_QUERY}


class TokenSerializer(ModelReply):
    account = CharField(source="account.name")
    state = ChoiceField(["active", "expired", "revoked"])
    refused = CharField(help_text="Why an active token does not work while its account is barred, or empty.")

    class Meta:
        model = Token
        fields = ["id", "label", "created_by", "created_at", "expires_at", "last_used_at", "revoked_at"]


class NewTokenSerializer(TokenSerializer):
    token = CharField(source="text")


class Tokens(View):
    @describe("List tokens", query=FILTERS, reply=TokenSerializer(many=True))
    def get(self, request: Request) -> Response:
        """Without `config.view` or `access.manage`, only your own."""
        query = self.query(FILTERS)
        return page(request, query, tokens.visible(request.caller, query.get("account", "")), self.show, "id")

    @describe("Create a token", body=tokens.SCHEMA, reply=NewTokenSerializer(), status=201)
    def post(self, request: Request) -> Response:
        """The reply is the only place where `token` is ever shown."""
        body = self.body(tokens.SCHEMA)
        token, text = tokens.create(request.caller, body.pop("account"), **body)
        token.text = text  # type: ignore[attr-defined]
        return self.reply(token)


class OneToken(View):
    @describe("Read one token's record", reply=TokenSerializer())
    def get(self, request: Request, id: str) -> Response:
        return self.reply(tokens.get(request.caller, id))


class Revoke(View):
    @describe("Revoke a token", reply=TokenSerializer())
    def post(self, request: Request, id: str) -> Response:
        """Its open streams end. Its record stays, as events refer to it."""
        return self.reply(tokens.revoke(request.caller, id))


urlpatterns = [
    path("tokens/", Tokens.as_view()),
    path("tokens/<str:id>/", OneToken.as_view()),
    path("tokens/<str:id>/revoke/", Revoke.as_view()),
]
