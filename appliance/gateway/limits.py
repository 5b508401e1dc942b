"""The gateway's limits and times. Each is a host setting: `idle_seconds` is FUMEHOOD_GATEWAY_IDLE_SECONDS."""

from dataclasses import dataclass, fields
from typing import Any

from appliance import environment
from appliance.errors import Invalid


@dataclass(frozen=True)
class Limits:
    connections: int = 256  # per sandbox
    header_bytes: int = 64 * 1024
    idle_seconds: float = 600
    connect_seconds: float = 30  # to resolve a name, and again to connect and shake hands
    greeting_seconds: float = 10  # for a client to speak, where no rule allows anything
    keepalive_seconds: float = 30  # an unused upstream connection is kept this long
    dns_seconds: float = 10  # an answer is kept this long
    poll_seconds: float = 0.25
    stale_seconds: float = 15  # with no word from the source for this long, everything is denied
    denial_burst: int = 100  # denials that get an event each, before they are folded
    denials_per_second: float = 5

    @classmethod
    def configured(cls) -> "Limits":
        values: dict[str, Any] = {}
        for field in fields(cls):
            name = f"GATEWAY_{field.name.upper()}"
            read: Any = environment.integer if field.type is int else environment.number
            values[field.name] = read(name, field.default)
            if not values[field.name] and field.name not in ("keepalive_seconds", "dns_seconds"):
                raise Invalid(f"FUMEHOOD_{name} must be more than 0")
        return cls(**values)
