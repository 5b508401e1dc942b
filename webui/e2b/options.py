"""Turns the SDKs' options into a request for a sandbox. An option is honoured or refused by name, never dropped."""

import math
from collections.abc import Mapping
from typing import Any

from appliance import schemas
from appliance.access.callers import Caller
from appliance.errors import Fault, Invalid
from appliance.images.guest import INTERPRETER
from appliance.sandboxes import queries, specs
from appliance.sandboxes.models import Image
from appliance.schemas import BOOLEAN, STRING, array, record
from webui.e2b.errors import Unsupported

DEFAULT_TEMPLATE = "base"  # What the SDKs send when their caller names none.

_IMAGES = {"code-interpreter-v1": INTERPRETER, "e2bdev/base": DEFAULT_TEMPLATE}
_RENAMED = {
    "templateID": "image",
    "timeout": "timeout",
    "cpuCount": "vcpus",
    "memoryMB": "memory_mib",
    "metadata": "labels",
    "envVars": "env",
}
_LISTS = {"allowOut": array(STRING), "denyOut": array(STRING)}
_NETWORK = record(_LISTS)
_NEW = record(
    {
        **{theirs: specs.COMMON[ours] for theirs, ours in _RENAMED.items()},
        "autoPause": BOOLEAN,
        "autoResume": record({"enabled": BOOLEAN}),
        "allow_internet_access": BOOLEAN,
        "network": _NETWORK,
    }
)

_NO_REBOOT = "a paused sandbox keeps its memory and its size"
_STARTED = "start the program in a sandbox, and use create_snapshot"
# For each: the values that ask for what Fumehood does anyway, the option's name in the SDK, and what to do instead.
_FIXED: dict[str, tuple[tuple[Any, ...], str, str]] = {
    "secure": ((True, False), "secure", ""),
    "requireHealthyGuest": ((False,), "pause(strict=True)", ""),
    "memory": ((True,), "pausing or resuming without memory", _NO_REBOOT),
    "autoPauseMemory": ((True,), "pausing without memory", _NO_REBOOT),
    "tags": (([],), "tags of templates", "put the version in the name"),
    "maxCpuCount": ((), "max_cpu_count", _NO_REBOOT),
    "maxMemoryMB": ((), "max_memory_mb", _NO_REBOOT),
    "minFreeDiskMb": ((0,), "min_free_disk_mb", "the role's defaults give a sandbox its disk"),
    "startCmd": ((), "set_start_cmd", _STARTED),
    "readyCmd": ((), "set_ready_cmd", _STARTED),
    "fromImageRegistry": ((), "a registry's login in a template", "import the image with `fumehood image import`"),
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


def image_named(template: str) -> str:
    return _IMAGES.get(template, template)


def new_sandbox(caller: Caller, given: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
    """Return the request, and whether a call is to resume the sandbox."""
    given = accepted(given, _NEW)
    request = {ours: given[theirs] for theirs, ours in _RENAMED.items() if theirs in given}
    # Without a name it gets the role's default image, which is `base` unless the role says otherwise.
    if (template := request.pop("image", DEFAULT_TEMPLATE)) != DEFAULT_TEMPLATE:
        request = _source(caller, template) | request
    if narrowing := _narrowing(given.get("network", {}), given.get("allow_internet_access")):
        request["network"] = narrowing
    request["on_timeout"] = "pause" if given.get("autoPause") else "destroy"
    return request, given.get("autoResume", {}).get("enabled", False)


def _source(caller: Caller, template: str) -> dict[str, Any]:
    """The SDKs have one name for an image and a snapshot. A template that they built keeps its sizes."""
    image = Image.objects.filter(name=template).first() or Image.objects.filter(name=image_named(template)).first()
    if not (image and caller.role.may_use("image", image.name)) and queries.own_snapshot(caller, template):
        return {"snapshot": template}
    return {"image": image.name, **image.config.get("sizes", {})} if image else {"image": image_named(template)}


def updated_network(given: Mapping[str, Any]) -> dict[str, Any]:
    given = accepted(given, record({**_LISTS, "allow_internet_access": BOOLEAN}))
    return _narrowing(given, given.get("allow_internet_access"))


def _narrowing(network: Mapping[str, Any], internet: bool | None) -> dict[str, Any]:
    narrowing = {
        "allow": network.get("allowOut"),
        "deny": network.get("denyOut"),
        "deny_all": internet is False or network.get("allowOut") == [],  # An empty list allows nothing.
    }
    return {name: value for name, value in narrowing.items() if value}


def resumed(given: Mapping[str, Any]) -> int | None:
    """The timeout of a call that connects or resumes."""
    if given.get("cpuCount") or given.get("memoryMB"):
        raise Unsupported("resizing on resume", _NO_REBOOT)
    if given.get("autoPause"):
        raise Invalid(faults=[Fault("can be set only when a sandbox is created", "autoPause")])
    return accepted(given, record({"timeout": specs.TIMEOUT, "autoPause": BOOLEAN})).get("timeout")
