"""Servers on loopback that record what they saw, and a CA that signs for them.

ca = Authority()
with Upstream(ca.context("api.corp.example")) as api:   # without a context it speaks plain HTTP
    ...                                                 # trust `ca.pem`, map the name to 127.0.0.1, use `api.port`
    assert api.requests[0].headers["Authorization"] == "Bearer key"
"""

from tests.upstreams.authority import Authority
from tests.upstreams.servers import Call, Server, Upstream

__all__ = ["Authority", "Call", "Server", "Upstream"]
