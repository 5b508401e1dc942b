"""Carries out image jobs, one at a time, and then uninstalls the files that nothing names any longer."""

import logging
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.db import DatabaseError, transaction
from django.utils import timezone
from huey import crontab

from appliance.access import changes, references
from appliance.access.callers import Caller
from appliance.environment import host_settings
from appliance.errors import Conflict, Forbidden, Invalid, Problem
from appliance.images import oci
from appliance.machines.client import LauncherDown
from appliance.sandboxes import host, lifecycle
from appliance.sandboxes.models import Image, ImageJob, Sandbox, Upload
from appliance.sandboxes.states import UNFINISHED, State
from appliance.store import batches, notifications
from appliance.store.queue import huey
from appliance.store.transactions import write_lock

log = logging.getLogger(__name__)

TOPIC = "image-job"
ATTEMPTS = 2
KEPT = timedelta(days=30)
CHECK_SECONDS = 0.5

_alone = threading.Lock()
_asked = threading.Event()


def limit() -> int:
    """Return the most bytes that an image's layers may hold."""
    return host_settings.MAX_IMAGE_MIB * host.MIB


def document(image: Image) -> dict[str, Any]:
    """Describe an image for the audit trail. Variables are only named, since their values may be credentials."""
    config = {**image.config, "env": sorted(image.config.get("env", {}))}
    return {"digest": image.digest, "size": image.size, "origin": image.origin, **config}


def require_may_change(caller: Caller, name: str) -> None:
    """Require that the image is new or within the caller's role, since its content runs with its users' secrets."""
    if caller.role.may_use("image", name):
        return
    if Image.objects.filter(name=name).exists() or references.users_of("image", name, 1):
        raise Forbidden(f'image "{name}" is outside role "{caller.role.name}"', field="name")


def run_pending() -> None:
    """Run the open jobs, then remove unused files. One thread runs this, so a `running` job was interrupted."""
    _asked.set()
    while _asked.is_set() and _alone.acquire(blocking=False):
        try:
            _asked.clear()
            oci.remove_leftovers(settings.LAYOUT.uploads)
            while job := ImageJob.objects.filter(state__in=ImageJob.OPEN).order_by("created_at").first():
                _carry_out(job)
            _sweep()
        except (LauncherDown, DatabaseError) as error:
            log.warning("image jobs will be tried again in a minute: %s", error)
        finally:
            _alone.release()


process_image_jobs = huey.task(name="process_image_jobs")(run_pending)
huey.periodic_task(crontab(), name="process_image_jobs_each_minute")(run_pending)


def _carry_out(job: ImageJob) -> None:
    caller = Caller(job.owner, job.token_id, job.source) if job.owner else Caller.system()
    launcher = host.launcher()
    launcher.status()  # While it is down the job waits, and loses no attempt.
    try:
        if job.attempts >= ATTEMPTS:
            raise Conflict(f"it was interrupted {ATTEMPTS} times")
        _update(job, state=State.RUNNING, attempts=job.attempts + 1)
        watch = _Watch(job, caller)
        watch("starting")
        with (_from_sandbox if job.sandbox else _from_upload)(job, watch) as (converted, origin, config):
            watch("installing")
            size = converted.path.stat().st_size
            host.require_room(size)
            image = Image(name=job.name, digest=launcher.install_image(converted.path), size=size)
        image.origin, image.config = origin[:200], config
        with write_lock():
            watch.require_right()
            require_may_change(caller, job.name)
            _register(caller, image)
            _end(job, State.SUCCEEDED, digest=image.digest)
    except (LauncherDown, DatabaseError):
        raise
    except Exception as error:
        if not isinstance(error, Problem | OSError):
            log.exception("making the image %s failed", job.name)
        with write_lock():
            detail = {"job": job.id, "why": str(error)}
            caller.record(
                "image.failed", actor=job.owner_name, severity="warning", subject=f"image:{job.name}", **detail
            )
            _end(job, State.FAILED, error=str(error))


class _Watch:
    """Notes a job's progress, and gives it up when the disk fills or its owner loses the right to it."""

    def __init__(self, job: ImageJob, caller: Caller) -> None:
        self.job, self.caller, self.checked = job, caller, 0.0

    def __call__(self, step: str) -> None:
        if time.monotonic() - self.checked >= CHECK_SECONDS:
            host.require_room()
            self.require_right()
            if step != self.job.progress:
                _update(self.job, progress=step[:100])
            self.checked = time.monotonic()

    def require_right(self) -> None:
        if self.caller.name != self.job.owner_name or not self.caller.still_valid():
            raise Forbidden(f'the token or the account of "{self.job.owner_name}" is no longer valid')
        self.caller.require("images.manage")


Made = tuple[oci.Converted, str, dict[str, Any]]  # With its origin and its settings.


@contextmanager
def _from_upload(job: ImageJob, watch: _Watch) -> Iterator[Made]:
    if job.upload is None:
        raise Invalid("its upload is gone; send the archive again")
    with oci.from_archive(job.upload.path, settings.LAYOUT.uploads, limit(), watch, job.tag) as converted:
        yield converted, f"imported {converted.name}".strip(), converted.settings


@contextmanager
def _from_sandbox(job: ImageJob, watch: _Watch) -> Iterator[Made]:
    """Convert a tar that the guest sends. Its file system is never mounted on the host."""
    sandbox = lifecycle.own(watch.caller, job.sandbox, State.RUNNING)
    with (
        host.guest(sandbox.vm_id, timeout=120).export_root(limit()) as tar,
        oci.from_root(_watched(tar, watch), settings.LAYOUT.uploads, limit(), watch) as converted,
    ):
        yield converted, f"built on {sandbox.image} in sandbox {sandbox.id}", sandbox.image_config


def _watched(pieces: Iterable[bytes], watch: _Watch) -> Iterator[bytes]:
    size = 0
    for piece in pieces:
        size += len(piece)
        watch(f"copying from the sandbox: {size // (50 * host.MIB) * 50} MiB")
        yield piece


def _register(caller: Caller, image: Image) -> None:
    """Save the image's row. Work on the old image has the digest and settings in its own row, and runs on."""
    old = Image.objects.filter(name=image.name).first()
    image.pk = old.pk if old else None
    image.save()
    changes.announce(caller, changes.Change(f"image:{image.name}", document(old) if old else None, document(image)))


def _end(job: ImageJob, state: State, **outcome: str) -> None:
    upload = job.upload
    _update(job, state=state, progress="", ended_at=timezone.now(), upload=None, **outcome)
    needed = upload is None or ImageJob.objects.filter(upload=upload).exists()
    if upload and not needed and Upload.objects.filter(id=upload.id, inputfile=None).delete()[0]:
        transaction.on_commit(lambda: upload.path.unlink(missing_ok=True))
    transaction.on_commit(lambda: notifications.notify(TOPIC, "web"))


def _update(job: ImageJob, **fields: Any) -> None:
    with write_lock():
        ImageJob.objects.filter(id=job.id).update(**fields)
    for name, value in fields.items():
        setattr(job, name, value)


def _sweep() -> None:
    """Remove unused image files and old jobs. Images are read before work, which takes its digest from them."""
    launcher = host.launcher()
    unused = set(launcher.images()) - set(Image.objects.values_list("digest", flat=True))
    unused -= set(Sandbox.objects.filter(state__in=UNFINISHED).values_list("image_digest", flat=True))
    for digest in unused:
        launcher.remove_image(digest)
    old = ImageJob.objects.filter(ended_at__lt=timezone.now() - KEPT)
    batches.write_each(old.values_list("id", flat=True), lambda id: old.filter(id=id).delete())


tend = run_pending
