"""Routes for a sandbox's ports: the traffic token, and links."""

from django.urls import path
from rest_framework.serializers import CharField, Serializer

from appliance.environment import ingress_port
from appliance.ports import links, names, traffic
from appliance.ports.models import Link
from webui.api.base import Request, Response, View, describe
from webui.api.replies import ModelReply, TextOrNull
from webui.links import address_of


class AccessSerializer(Serializer):
    traffic_token = CharField(help_text=f"Send it in the header `{names.TOKEN_HEADER}`. It opens every port.")
    url = TextOrNull(help_text="Where the port serves HTTP and WebSocket. Null if there is no sandbox domain.")
    tunnel_url = CharField(help_text=f"With `Upgrade: {names.TUNNEL_PROTOCOL}`, this becomes a TCP connection to it.")


class LinkSerializer(ModelReply):
    class Meta:
        model = Link
        fields = ["id", "port", "signed_in", "created_at", "expires_at"]


class NewLinkSerializer(LinkSerializer):
    url = CharField()


class Access(View):
    @describe("Get what a program needs to reach a port", reply=AccessSerializer(), needs=("ports.open",))
    def post(self, request: Request, id: str, port: int) -> Response:
        token, tunnel = traffic.open_port(request.caller, id, port), f"{names.TUNNEL_PATH}{port}-{id}"
        # nginx passes tunnels on. A caller that has not come through it is on this host.
        front = request.build_absolute_uri("/")[:-1] if request.is_secure() else f"http://127.0.0.1:{ingress_port()}"
        url = names.domain() and names.origin(id, port)
        return self.reply({"traffic_token": token, "url": url, "tunnel_url": front + tunnel})


class NewLink(View):
    @describe("Make a link to a port", body=links.REQUEST, reply=NewLinkSerializer(), status=201, needs=("ports.open",))
    def post(self, request: Request, id: str, port: int) -> Response:
        """The reply is the only place where `url` is ever shown."""
        link, key = links.create(request.caller, id, port, self.body())
        link.url = address_of(request, link, key)  # type: ignore[attr-defined]
        return self.reply(link)


class Links(View):
    @describe("List a sandbox's links that have not expired", reply=LinkSerializer(many=True))
    def get(self, request: Request, id: str) -> Response:
        return self.reply(links.of_sandbox(request.caller, id))


class OneLink(View):
    @describe("Revoke a link, and end the visits that came by it", status=204)
    def delete(self, request: Request, id: str, link: str) -> Response:
        links.revoke(request.caller, id, link)
        return Response(status=204)


urlpatterns = [
    path("sandboxes/<str:id>/ports/<int:port>/access/", Access.as_view()),
    path("sandboxes/<str:id>/ports/<int:port>/links/", NewLink.as_view()),
    path("sandboxes/<str:id>/links/", Links.as_view()),
    path("sandboxes/<str:id>/links/<str:link>/", OneLink.as_view()),
]
