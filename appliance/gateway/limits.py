"""The gateway's limits and times. Each is a host setting: `idle_seconds` is FUMEHOOD_GATEWAY_IDLE_SECONDS."""

from dataclasses import dataclass, fields

from appliance.environment import host_settings


@dataclass(frozen=True)
class Limits:
    connections: int
    header_bytes: int
    idle_seconds: float
    connect_seconds: float
    greeting_seconds: float
    keepalive_seconds: float
    dns_seconds: float
    poll_seconds: float
    stale_seconds: float
    denial_burst: int
    denials_per_second: float
    body_mib: int

    @classmethod
    def configured(cls) -> "Limits":
        return cls(*(getattr(host_settings, f"GATEWAY_{field.name.upper()}") for field in fields(cls)))
