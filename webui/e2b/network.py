"""The SDKs' `update_network`, which replaces all network options. Here it can only narrow them."""

from django.http import HttpRequest, HttpResponse, HttpResponseBase

from appliance.access.callers import Caller
from appliance.sandboxes import network
from webui.e2b import options, sandboxes


def update(request: HttpRequest, caller: Caller, id: str) -> HttpResponseBase:
    asked = options.updated_network(sandboxes.body(request, caller))
    network.narrow(caller, sandboxes.alive(caller, id).id, asked)
    return HttpResponse(status=204)
