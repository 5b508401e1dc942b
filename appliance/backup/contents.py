"""What of the data folder a backup holds."""

from appliance.layout import Layout

DESCRIPTION = "backup.json"
ALWAYS = ("db", "checkpoints", "archive", "keys", "public", "web")
OUTPUTS = ("outputs", "uploads")
IMAGES = ("images",)


def loose_files(layout: Layout) -> tuple[str, ...]:
    return (layout.admin_password.name, layout.admin_token.name)
