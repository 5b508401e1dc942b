"""What a guest is told about itself before a workload runs. No secret's value is among it."""

from contextlib import suppress
from ipaddress import IPv4Network

from django.conf import settings

from appliance import environment
from appliance.audit import chain
from appliance.egress import grants
from appliance.errors import Invalid
from appliance.machines.guest import Guest, OldAgent
from appliance.sandboxes.models import Sandbox

# Programs treat these in ways of their own, so a connection to one would never reach the gateway.
_UNFIT = tuple(map(IPv4Network, ["0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3"]))


def placeholders(sandbox: Sandbox, profile: grants.Effective | None = None) -> dict[str, str]:
    """The variables that stand in for the sandbox's secrets."""
    secrets = grants.secrets(profile or grants.profile(sandbox.profile), sandbox.secrets)
    return {secret.env: sandbox.placeholder(secret.name) for secret in secrets if secret.env}


def stand_in_range() -> str | None:
    """The addresses that names resolve to inside a guest, if the site has chosen them."""
    if not (text := environment.text("STAND_IN_RANGE")):
        return None
    with suppress(ValueError):
        network = IPv4Network(text)
        if 8 <= network.prefixlen <= 22 and not any(map(network.overlaps, _UNFIT)):
            return str(network)
    raise Invalid(
        "FUMEHOOD_STAND_IN_RANGE must be an IPv4 range from /8 to /22, such as 198.18.0.0/15, outside "
        f"{', '.join(map(str, _UNFIT))}; not {text!r}"
    )


def prepare(guest: Guest, sandbox: Sandbox) -> None:
    try:
        _prepare(guest, sandbox, stand_in_range())
    except OldAgent as lack:  # It resumes all the same, with the range that it has.
        _prepare(guest, sandbox, None)
        detail = {"why": str(lack)}
        chain.record("sandbox.outdated", actor="system", severity="warning", **sandbox.event_fields, detail=detail)


def _prepare(guest: Guest, sandbox: Sandbox, stand_ins: str | None) -> None:
    profile, image = grants.profile(sandbox.profile), sandbox.image_config
    guest.prepare(
        f"fh-{sandbox.id}",
        ca_pem=settings.LAYOUT.ca_certificate.read_text(),
        env={**image.get("env", {}), **profile.env, **sandbox.env, **placeholders(sandbox, profile)},
        files=profile.files,
        user=image.get("user") or None,
        cwd=_workdir(sandbox.workdir, image.get("workdir", "")),
        stand_in_range=stand_ins,
    )


def _workdir(asked: str, of_image: str) -> str | None:
    if asked and of_image and not asked.startswith(("/", "~")):
        return f"{of_image.rstrip('/')}/{asked}"
    return asked or of_image or None
