"""What a guest is told about itself before a workload runs. No secret's value is among it."""

from django.conf import settings

from appliance.egress import grants
from appliance.machines.guest import Guest
from appliance.sandboxes.models import Sandbox


def placeholders(sandbox: Sandbox, profile: grants.Effective | None = None) -> dict[str, str]:
    """The variables that stand in for the sandbox's secrets."""
    secrets = grants.secrets(profile or grants.profile(sandbox.profile), sandbox.secrets)
    return {secret.env: sandbox.placeholder(secret.name) for secret in secrets if secret.env}


def prepare(guest: Guest, sandbox: Sandbox) -> None:
    profile, image = grants.profile(sandbox.profile), sandbox.image_config
    guest.prepare(
        f"fh-{sandbox.id}",
        ca_pem=settings.LAYOUT.ca_certificate.read_text(),
        env={**image.get("env", {}), **profile.env, **sandbox.env, **placeholders(sandbox, profile)},
        files=profile.files,
        user=image.get("user") or None,
        cwd=_workdir(sandbox.workdir, image.get("workdir", "")),
    )


def _workdir(asked: str, of_image: str) -> str | None:
    if asked and of_image and not asked.startswith(("/", "~")):
        return f"{of_image.rstrip('/')}/{asked}"
    return asked or of_image or None
