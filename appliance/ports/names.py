"""The host names and URLs under which sandboxes' ports are served."""

import re

from appliance.environment import host_settings, ingress_port
from appliance.errors import Conflict, Fault, Invalid

LOCAL_DOMAIN = "sandbox.localhost"
AGENT_PORT, INTERPRETER_PORT = 49983, 49999  # The E2B SDKs' own. The web process answers for them.
OWN_PATHS = "/.fumehood/"  # The ingress answers these itself, on every host.
LINK_PATH, TUNNEL_PATH = f"{OWN_PATHS}link", f"{OWN_PATHS}tunnel/"
TUNNEL_PROTOCOL = "fumehood-tunnel"
TOKEN_HEADER = "E2B-Traffic-Access-Token"

LABEL = re.compile(r"(?P<port>[1-9][0-9]{0,4})-(?P<sandbox>[0-9a-f]{20})")


def domain() -> str:
    """Return the sandbox domain. An installed appliance that was given none has none."""
    return host_settings.SANDBOX_DOMAIN or ("" if host_settings.HTTPS else LOCAL_DOMAIN)


def require_domain() -> None:
    if not domain():
        raise Conflict(
            "links need a sandbox domain, and this appliance has none; use `fumehood sandbox forward`, "
            "or have it installed with --sandbox-domain"
        )


def scheme() -> str:
    return "https" if host_settings.HTTPS else "http"


def domain_and_port() -> str:
    """Return what follows `PORT-ID.` in a URL."""
    port = host_settings.PUBLIC_PORT if host_settings.HTTPS else ingress_port()
    return domain() if (scheme(), port) in (("https", 443), ("http", 80)) else f"{domain()}:{port}"


def origin(sandbox_id: str, port: int) -> str:
    return f"{scheme()}://{port}-{sandbox_id}.{domain_and_port()}"


def parse_host(host: str) -> tuple[str, int] | None:
    """Return the sandbox and the port that a Host header names under the sandbox domain."""
    label, _, rest = host.lower().partition(":")[0].partition(".")
    match = LABEL.fullmatch(label)
    return (match["sandbox"], int(match["port"])) if match and rest and rest == domain() else None


def check_port(port: int) -> None:
    if not 0 < port < 65536:
        raise Invalid(faults=[Fault("must be from 1 to 65535", "port")])
    if port in (AGENT_PORT, INTERPRETER_PORT):
        raise Invalid(faults=[Fault(f"{port} is kept for the E2B SDK's own calls; serve on another", "port")])
