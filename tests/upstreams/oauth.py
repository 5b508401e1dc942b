"""oauthlib's server for the client-credentials grant, and an API that takes its tokens."""

import base64
import time
from types import SimpleNamespace
from urllib.parse import unquote_plus

from oauthlib.oauth2 import BackendApplicationServer, RequestValidator

CLIENT_ID, CLIENT_SECRET, SCOPE = "agents", "s3cr3t +/%:&=-7f1c9e", "records.read"


class Issuer(RequestValidator):
    """`token` and `api` are handlers for an Upstream. With `in_form`, the client must not use a Basic login."""

    def __init__(self, seconds=3600, in_form=False):
        self.in_form, self.issued, self.valid = in_form, [], {}
        self._server = BackendApplicationServer(self, token_expires_in=seconds)

    def token(self, call):
        if call.method != "POST":
            return call.reply("only POST", 405)
        url = f"https://{call.headers['Host']}{call.target}"
        headers, body, status = self._server.create_token_response(url, call.method, call.body.decode(), call.headers)
        call.reply(body, status, headers)

    def accepts(self, call):
        url = f"https://{call.headers['Host']}{call.path}"
        return self._server.verify_request(url, headers=dict(call.headers), scopes=[SCOPE])[0]

    def api(self, call):
        """Answers with the size of the body, or under /echo with every token that was issued."""
        if not self.accepts(call):
            return call.reply("who are you?", 401, {"WWW-Authenticate": 'Bearer error="invalid_token"'})
        call.reply(" ".join(self.issued) if call.path == "/echo" else f"got {len(call.body)}")

    def authenticate_client(self, request, *_, **__):
        given = [request.client_id, request.client_secret]
        if not self.in_form:
            login = base64.b64decode(request.headers.get("Authorization", "").removeprefix("Basic ")).decode()
            given = [unquote_plus(part) for part in login.split(":")]
        request.client = SimpleNamespace(client_id=CLIENT_ID)
        return given == [CLIENT_ID, CLIENT_SECRET]

    def validate_grant_type(self, client_id, grant_type, *_, **__):
        return grant_type == "client_credentials"

    def get_default_scopes(self, *_, **__):
        return []

    def validate_scopes(self, client_id, scopes, *_, **__):
        return scopes == [SCOPE]

    def save_bearer_token(self, token, *_, **__):
        self.issued.append(token["access_token"])
        self.valid[token["access_token"]] = time.monotonic() + token["expires_in"]

    def validate_bearer_token(self, token, *_):
        return self.valid.get(token, 0) > time.monotonic()
