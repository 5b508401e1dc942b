"""Lists the parts of the data folder that a backup holds."""

from appliance.layout import Layout

DESCRIPTION = "backup.json"
ALWAYS = ("db", "checkpoints", "archive", "keys", "public", "web")
OUTPUTS = ("outputs", "uploads")
IMAGES = ("images",)


def loose_files(layout: Layout) -> tuple[str, ...]:
    return (layout.admin_password.name, layout.admin_token.name)


def belongs(name: str) -> bool:
    """Return whether a backup holds this file. The guest's kernel and agent come from the release instead."""
    return not (name.startswith("images/") and name.count("/") > 1)
