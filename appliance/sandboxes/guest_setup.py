"""What a guest is told about itself before a workload runs. No secret's value is among it."""

from django.conf import settings

from appliance.audit import chain
from appliance.egress import grants
from appliance.environment import host_settings
from appliance.machines.guest import Guest, OldAgent
from appliance.sandboxes.models import Sandbox

# Programs treat these in ways of their own, so a connection to one would never reach the gateway.


def placeholders(sandbox: Sandbox, profile: grants.Effective | None = None) -> dict[str, str]:
    """The variables that stand in for the sandbox's secrets."""
    secrets = grants.secrets(profile or grants.profile(sandbox.profile), sandbox.secrets)
    return {secret.env: sandbox.placeholder(secret.name) for secret in secrets if secret.env}


def prepare(guest: Guest, sandbox: Sandbox) -> None:
    try:
        _prepare(guest, sandbox, host_settings.STAND_IN_RANGE)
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
