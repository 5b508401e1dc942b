"""The site's proxy, and which destinations are dialled without it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from appliance.errors import Fault, Invalid, parse_each
from appliance.policy.addresses import Network
from appliance.policy.hosts import authority
from appliance.policy.narrowing import Places, parse_place
from appliance.policy.requests import request_from_url


@dataclass(frozen=True)
class Proxy:
    scheme: str
    host: str
    port: int
    direct: Places
    trust_addresses: bool

    @property
    def url(self) -> str:
        return f"{self.scheme}://{authority(self.host, self.port)}"


def parse_proxy(section: Mapping[str, Any]) -> Proxy | None:
    """Read the section `proxy`, or raise Invalid with a fault for each bad field. An empty one means no proxy."""
    if not section:
        return None
    faults: list[Fault] = []
    direct = Places.of(parse_each(direct_entry, section.get("direct", ()), "direct", faults))
    try:
        place = _parse_url(section.get("url", "").strip())
    except Invalid as error:
        faults.insert(0, Fault(error.faults[0].message, "url"))
    if faults:
        raise Invalid(faults=faults)
    return Proxy(*place, direct, bool(section.get("trust_addresses")))


def direct_entry(text: str) -> str | Network:
    """Return a host pattern or a range, whose `str()` is its one spelling."""
    if (place := parse_place(text)) == "*":
        raise Invalid("this would leave nothing for the proxy; to do without one, empty the section")
    return place


def _parse_url(text: str) -> tuple[str, str, int]:
    if "@" in text:  # It is not quoted, as it has a password in it.
        raise Invalid("cannot carry a login; declare a secret with auth basic:USERNAME, and name it in `secret`")
    if not text.lower().startswith(("http://", "https://")):
        raise Invalid("must begin with http:// or https://, like http://proxy.corp.example:3128")
    request = request_from_url(text)
    if request.path != "/" or request.query:
        raise Invalid("has only a host and a port; a PAC file is not read, so give the proxy that it names")
    return request.scheme, request.host, request.port
