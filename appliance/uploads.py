"""Keeps what callers send ahead of a task, an image import or a build. The host never looks inside."""

import hashlib
import os
import threading
from collections.abc import Iterable, Iterator

from django.db import transaction
from django.db.models import Exists, OuterRef, QuerySet, Sum

from appliance.access.callers import Caller, guarded
from appliance.audit import batches
from appliance.environment import host_settings
from appliance.errors import Conflict, NotFound, TooLarge, TooMany
from appliance.sandboxes import host
from appliance.sandboxes.models import ImageJob, InputFile, Upload
from appliance.sandboxes.states import UNFINISHED
from appliance.store.transactions import write_lock

MAX_BYTES = 1 << 30
SENDERS = ("tasks.submit", "images.manage")
VIEWERS = ("work.view_all", "audit.view", "work.contain")

# The uploads that are arriving, each with its owner and the bytes set aside for it. Only the web process receives any.
_in_flight: dict[str, tuple[int | None, int]] = {}
_in_flight_lock = threading.Lock()


def quota() -> int:
    """Return the bytes that one account's uploads may take, stored and arriving."""
    return host_settings.MAX_UPLOADS_MIB * host.MIB


@guarded
def receive(
    caller: Caller, content: Iterable[bytes], *, is_tar: bool = False, announced: int = 0, key: str = ""
) -> Upload:
    """Store `content` as it arrives. If that fails, nothing is left. An `announced` size is set aside at once."""
    caller.require(*SENDERS)
    host.require_open()
    upload = Upload(owner_id=caller.account.pk, size=0, is_tar=is_tar, key=key)
    digest = hashlib.sha256()
    try:
        _set_aside(caller, upload, announced)
        with open(upload.path, "xb") as file:
            for piece in content:
                upload.size += len(piece)
                if upload.size > announced:
                    _set_aside(caller, upload, upload.size)
                host.require_room(len(piece))
                digest.update(piece)
                file.write(piece)
            file.flush()
            os.fsync(file.fileno())
        upload.sha256 = digest.hexdigest()
        with write_lock(savepoint=True):
            caller.confirm()
            upload.save(force_insert=True)
            caller.record("upload.received", upload=upload.id, bytes=upload.size, sha256=upload.sha256)
    except BaseException:
        upload.path.unlink(missing_ok=True)
        raise
    finally:
        with _in_flight_lock:
            _in_flight.pop(upload.id, None)
    return upload


def _set_aside(caller: Caller, upload: Upload, size: int) -> None:
    most = quota()
    if size > MAX_BYTES:
        raise TooLarge("an upload is limited to 1 GiB")
    if size > most:
        raise TooLarge(f"this upload is larger than the limit of {most // host.MIB} MiB for all uploads of one account")
    with _in_flight_lock:
        _in_flight.pop(upload.id, None)  # If it is refused, the others can have its share at once.
        arriving = {id: bytes for id, (owner, bytes) in _in_flight.items() if owner == upload.owner_id}
        stored = Upload.objects.filter(owner=upload.owner_id).exclude(id__in=arriving).aggregate(size=Sum("size"))
        if (stored["size"] or 0) + sum(arriving.values()) + max(size, 1) > most:
            raise TooMany(
                f'this would take "{caller.name}" past the limit of {most // host.MIB} MiB of uploads; each is kept '
                f"for {Upload.KEPT_HOURS} hours, or until `fumehood upload delete` removes it"
            )
        _in_flight[upload.id] = (upload.owner_id, size)


def visible(caller: Caller) -> QuerySet[Upload]:
    """List the caller's uploads, or everyone's if the caller oversees all work. Each has `in_use`."""
    found = Upload.objects.all() if caller.can(*VIEWERS) else Upload.objects.filter(owner=caller.account.pk or 0)
    tasks = InputFile.objects.filter(upload=OuterRef("pk"), sandbox__state__in=UNFINISHED)
    imports = ImageJob.objects.filter(upload=OuterRef("pk"), state__in=ImageJob.OPEN)
    builds = ImageJob.objects.filter(contexts=OuterRef("pk"))
    return found.select_related("owner").annotate(in_use=Exists(tasks) | Exists(imports) | Exists(builds))


def find(caller: Caller, id: str) -> Upload:
    """Find an upload that the caller may see."""
    if upload := visible(caller).filter(id=id).first():
        return upload
    raise NotFound(f'there is no upload "{id[:100]}"; one is kept for {Upload.KEPT_HOURS} hours')


def users(upload: Upload) -> list[str]:
    """List some of the unfinished work that needs the upload."""
    inputs = InputFile.objects.filter(upload=upload, sandbox__state__in=UNFINISHED)
    imports = ImageJob.objects.filter(upload=upload, state__in=ImageJob.OPEN)
    return [
        *(f"task {id}" for id in inputs.values_list("sandbox__id", flat=True).distinct()[:5]),
        *(f'the import of image "{name}"' for name in imports.values_list("name", flat=True)[:5]),
        *(f'the build of image "{name}"' for name in upload.builds.values_list("name", flat=True)[:5]),
    ]


@guarded
def delete(caller: Caller, id: str) -> None:
    """Remove an upload that no unfinished work needs. Another account's takes the permission `work.contain`."""
    upload = find(caller, id)
    if upload.owner_id != caller.account.pk:
        caller.require("work.contain")
    spent = InputFile.objects.filter(upload=upload).exclude(sandbox__state__in=UNFINISHED)
    batches.delete(spent)
    with write_lock(savepoint=True):
        upload = find(caller, id)
        if needed_by := users(upload):
            raise Conflict(f"upload {id} is needed by {', '.join(needed_by)}; delete it when that has ended")
        owner, path = upload.owner.name if upload.owner else None, upload.path
        caller.record("upload.deleted", upload=id, bytes=upload.size, sha256=upload.sha256, owner=owner)
        spent.delete()
        upload.delete()
        transaction.on_commit(lambda: path.unlink(missing_ok=True))


def read(upload: Upload) -> Iterator[bytes]:
    with open(upload.path, "rb") as file:
        while piece := file.read(host.MIB):
            yield piece
