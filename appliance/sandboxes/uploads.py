"""Keeps what callers send ahead of a task or an image import. The host never looks inside."""

import hashlib
import os
from collections.abc import Iterable, Iterator

from django.db import transaction
from django.db.models import Sum

from appliance import environment
from appliance.access.callers import Caller, guarded
from appliance.errors import Fault, Invalid, TooLarge, TooMany
from appliance.sandboxes import host
from appliance.sandboxes.models import Upload

MAX_BYTES = 1 << 30
KEPT_HOURS = 6


@guarded
def receive(caller: Caller, content: Iterable[bytes], *, is_tar: bool = False) -> Upload:
    """Store `content` as it arrives. If that fails, nothing is left."""
    caller.require("tasks.submit", "images.manage")
    host.require_open()
    held = Upload.objects.filter(owner=caller.account.pk).aggregate(size=Sum("size"))["size"] or 0
    most = environment.integer("MAX_UPLOADS_MIB", 16384)
    if held >= most * host.MIB:
        raise TooMany(f'"{caller.name}" is at the limit of {most} MiB of uploads; each is kept for {KEPT_HOURS} hours')

    upload = Upload(owner_id=caller.account.pk, size=0, is_tar=is_tar)
    digest = hashlib.sha256()
    try:
        with open(upload.path, "xb") as file:
            for piece in content:
                upload.size += len(piece)
                if upload.size > MAX_BYTES:
                    raise TooLarge("an upload is limited to 1 GiB")
                host.require_room(len(piece))
                digest.update(piece)
                file.write(piece)
            file.flush()
            os.fsync(file.fileno())
        upload.sha256 = digest.hexdigest()
        with transaction.atomic():
            upload.save(force_insert=True)
            caller.record("upload.received", upload=upload.id, bytes=upload.size, sha256=upload.sha256)
    except BaseException:
        upload.path.unlink(missing_ok=True)
        raise
    return upload


def get(caller: Caller, id: str, field: str = "upload") -> Upload:
    upload = Upload.objects.filter(id=id, owner=caller.account.pk).first()
    if upload is None:
        raise Invalid(faults=[Fault(f'you have no upload "{id[:100]}"; one is kept for {KEPT_HOURS} hours', field)])
    return upload


def read(upload: Upload) -> Iterator[bytes]:
    with open(upload.path, "rb") as file:
        while piece := file.read(host.MIB):
            yield piece
