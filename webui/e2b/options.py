"""Turns the SDKs' options into a request for a sandbox. An option is honoured or refused by name, never dropped."""

import math
from collections.abc import Mapping
from typing import Any

from appliance import schemas
from appliance.errors import Fault, Invalid
from appliance.sandboxes import specs
from appliance.schemas import BOOLEAN, STRING, array, record
from webui.e2b.errors import Unsupported

DEFAULT_TEMPLATE = "base"  # What the SDKs send when their caller names none.

_RENAMED = {
    "templateID": "image",
    "timeout": "timeout",
    "cpuCount": "vcpus",
    "memoryMB": "memory_mib",
    "metadata": "labels",
    "envVars": "env",
}
_NETWORK = record({"allowOut": array(STRING), "denyOut": array(STRING)})
_NEW = record(
    {
        **{theirs: specs.COMMON[ours] for theirs, ours in _RENAMED.items()},
        "autoPause": BOOLEAN,
        "allow_internet_access": BOOLEAN,
        "network": _NETWORK,
    }
)

_NO_REBOOT = "a paused sandbox keeps its memory and its size"
# For each: the values that ask for what Fumehood does anyway, the option's name in the SDK, and what to do instead.
_FIXED: dict[str, tuple[tuple[Any, ...], str, str]] = {
    "secure": ((True, False), "secure", ""),
    "requireHealthyGuest": ((False,), "pause(strict=True)", ""),
    "memory": ((True,), "pausing or resuming without memory", _NO_REBOOT),
    "autoPauseMemory": ((True,), "pausing without memory", _NO_REBOOT),
    "autoResume": (({"enabled": False},), "auto_resume", "call connect()"),
    "pausedRetentionSeconds": ((), "paused_retention", "the site sets how long paused sandboxes are kept"),
    "mcp": (({},), "the option mcp", "see `fumehood mcp`"),
    "iam": (({},), "the option iam", "the gateway adds the role's secrets"),
    "volumeMounts": (([],), "volume_mounts", "a sandbox has no shared folders"),
    "allowPublicTraffic": (
        (False,),
        "network.allow_public_traffic",
        "no port is public, so send the traffic token or make a link",
    ),
    "exposeLocalhostPorts": ((True, False), "network.expose_localhost_ports", ""),
    "maskRequestHost": (("", "localhost:${PORT}"), "network.mask_request_host", "a server sees localhost:PORT"),
    "httpsPorts": (([],), "network.https_ports", "serve plain HTTP, or use `fumehood sandbox forward`"),
    "rules": (({},), "network.rules", "the gateway adds the role's secrets"),
    "egressProxy": ((), "network.egress_proxy", "all egress passes the gateway"),
    "dnsServers": (([],), "network.dns_servers", "the gateway resolves names"),
}


def accepted(given: Mapping[str, Any], schema: schemas.Schema) -> dict[str, Any]:
    """What is left of `given` once unsupported options are refused, checked against `schema`."""
    rest = _supported(given)
    schemas.validate(rest, schema)
    return rest


def _supported(given: Mapping[str, Any]) -> dict[str, Any]:
    rest = {}
    for name, value in given.items():
        if value is None:
            continue
        if name == "timeout" and isinstance(value, float) and value > 0:
            value = math.ceil(value)  # Deadlines are in whole seconds.
        if name not in _FIXED:
            rest[name] = _supported(value) if name == "network" and isinstance(value, dict) else value
        elif value not in _FIXED[name][0]:
            raise Unsupported(*_FIXED[name][1:])
    return rest


def new_sandbox(given: Mapping[str, Any]) -> dict[str, Any]:
    given = accepted(given, _NEW)
    request = {ours: given[theirs] for theirs, ours in _RENAMED.items() if theirs in given}
    if request.get("image") == DEFAULT_TEMPLATE:
        del request["image"]  # The role's default image, which is `base` unless the role says otherwise.
    network = given.get("network", {})
    narrowing = {
        "allow": network.get("allowOut"),
        "deny": network.get("denyOut"),
        # An empty list of what is allowed allows nothing.
        "deny_all": given.get("allow_internet_access") is False or network.get("allowOut") == [],
    }
    if narrowing := {name: value for name, value in narrowing.items() if value}:
        request["network"] = narrowing
    return request | {"on_timeout": "pause" if given.get("autoPause") else "destroy"}


def resumed(given: Mapping[str, Any]) -> int | None:
    """The timeout of a call that connects or resumes."""
    if given.get("cpuCount") or given.get("memoryMB"):
        raise Unsupported("resizing on resume", _NO_REBOOT)
    if given.get("autoPause"):
        raise Invalid(faults=[Fault("can be set only when a sandbox is created", "autoPause")])
    return accepted(given, record({"timeout": specs.TIMEOUT, "autoPause": BOOLEAN})).get("timeout")
