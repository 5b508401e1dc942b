"""The framework's authentication, throttle and permission classes. `appliance.access` has the rules behind them."""

from typing import Any

from rest_framework.authentication import BaseAuthentication
from rest_framework.permissions import BasePermission
from rest_framework.throttling import BaseThrottle

from appliance.access import authentication
from appliance.errors import Unauthenticated
from webui.api import reading


class BearerAuthentication(BaseAuthentication):
    def authenticate(self, request: Any) -> tuple[Any, Any]:
        scheme, _, text = request.META.get("HTTP_AUTHORIZATION", "").partition(" ")
        if scheme.lower() != "bearer" or not text.strip():
            raise Unauthenticated("send a token in the header `Authorization: Bearer TOKEN`")
        request.caller, token = authentication.identify(authentication.find(text), reading.source(request.META))
        return request.caller.account, token


class TokenThrottle(BaseThrottle):
    def allow_request(self, request: Any, view: Any) -> bool:
        authentication.throttle(request.caller)
        return True


class RolePermission(BasePermission):
    def has_permission(self, request: Any, view: Any) -> bool:
        authentication.accept(request.caller, request.auth)
        if view.route.needs:
            request.caller.require(*view.route.needs)
        return True
