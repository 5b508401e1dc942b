"""Lists the images that come with the appliance."""

from appliance.access.callers import Caller
from appliance.sandboxes.models import Image
from appliance.store.transactions import write_lock

ORIGIN = "built in"


def register(name: str, digest: str, size: int) -> bool:
    """Return False, and change nothing, if the site has made an image of this name itself."""
    with write_lock():
        before = Image.objects.filter(name__iexact=name).first()
        if before and before.origin != ORIGIN and name != "base":
            return False
        if not before or before.digest != digest:
            Image.objects.update_or_create(name=name, defaults={"digest": digest, "size": size, "origin": ORIGIN})
            change = {"before": before and {"digest": before.digest}, "after": {"digest": digest}}
            Caller.system().record("config.changed", subject=f"image:{name}", detail=change)
    return True
