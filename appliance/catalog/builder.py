"""Takes a build's sandbox through the steps of its recipe, and then leaves the job to `image_jobs`, which saves it.

Each build has a thread of its own, so that a long one holds up no other. Roles bound their number, as for any sandbox.
"""

import logging
import threading
from contextlib import suppress
from typing import Any

from django.db import DatabaseError, connection
from huey import crontab

from appliance import uploads
from appliance.catalog import build_logs, image_jobs, pulls
from appliance.errors import Conflict, Invalid, Problem
from appliance.sandboxes import lifecycle, workspace
from appliance.sandboxes.models import ImageJob
from appliance.sandboxes.states import State
from appliance.store.queue import huey

log = logging.getLogger(__name__)

CONTEXT = "/.fumehood-context"

_running: set[str] = set()
_running_lock = threading.Lock()


def run_pending() -> None:
    """Give each build that has steps left a thread, unless it has one."""
    for id in ImageJob.objects.filter(state__in=ImageJob.OPEN, has_steps_left=True).values_list("id", flat=True):
        with _running_lock:
            if id not in _running:
                threading.Thread(target=_run, args=(id,), name=f"build-{id}", daemon=True).start()
                _running.add(id)


start_builds = huey.task(name="start_builds")(run_pending)
huey.periodic_task(crontab(), name="start_builds_each_minute")(run_pending)


def _run(id: str) -> None:
    try:
        if job := ImageJob.objects.filter(id=id, state__in=ImageJob.OPEN, has_steps_left=True).first():
            carry_out(job)
    except DatabaseError as error:
        log.warning("the build %s will be looked at again in a minute: %s", id, error)
    finally:
        connection.close()
        with _running_lock:
            _running.discard(id)


def carry_out(job: ImageJob) -> None:
    try:
        if job.step:  # Nobody knows how far that step got, and a command is never started twice.
            raise Conflict("the worker was interrupted during this step; start it again")
        _Build(job).run()
    except DatabaseError:
        raise
    except Exception as error:
        image_jobs.fail(job, error)
    else:
        image_jobs.update(job, has_steps_left=False, progress="waiting to be saved")
        image_jobs.process_image_jobs()


class _Build:
    def __init__(self, job: ImageJob) -> None:
        self.job, self.steps = job, job.recipe["steps"]
        self.watch, self.log = image_jobs.Watch(job), build_logs.Writer(job)
        self.unpacked = ""  # The upload that lies in CONTEXT.

    def run(self) -> None:
        job, caller = self.job, self.watch.caller
        image_jobs.update(job, state=State.RUNNING)
        while True:
            self.watch("waiting for its sandbox")
            if lifecycle.settled(caller, job.sandbox, 2).state not in (State.QUEUED, State.STARTING):
                break
        self.space = workspace.enter(caller, job.sandbox)
        self.log.note(f"Started the sandbox {job.sandbox} on the image {self.space.sandbox.image}")
        for number, step in enumerate(self.steps, 1):
            image_jobs.update(job, step=number, progress=f"step {number} of {len(self.steps)}")
            self.watch.require_right()
            self.log.note(f"[{number}/{len(self.steps)}] {step['text']}")
            self._take(step, self.steps[number:])
        if user := job.recipe["settings"].get("user"):
            try:
                self.space.stat("/", user=user)
            except Invalid as error:
                raise Invalid(f"no command could run in the image, since {error}") from None

    def _take(self, step: dict[str, Any], later: list[dict[str, Any]]) -> None:
        match step["action"]:
            case "run":
                self._execute(step["argv"], env=step["env"], cwd=step["cwd"], user=step["user"])
            case "copy":
                self._copy(step, next((one["upload"] for one in later if "upload" in one), ""))
            case "mkdir":
                with suppress(Conflict):  # It is there already.
                    self.space.mkdir(step["path"], user=step["user"])
            case "pull":
                self.space.put(pulls.PROGRAM, [pulls.program()], user="root")
                self._execute(["python3", "-I", pulls.PROGRAM, *step["arguments"]], explains=True, user="root")

    def _execute(self, argv: list[str], explains: bool = False, **how: Any) -> None:
        """Run a command, and raise if it fails. With `explains`, what it writes to stderr is the cause."""
        said = b""
        with self.space:
            if how.get("cwd"):  # An image may name a working directory that it lacks.
                self._require_folder(how["cwd"], how["user"])
            for output in self.space.follow(self.space.start(argv, **how).id):
                self.log.output(output.stdout, output.stderr)
                self.watch(self.job.progress)
                said = (said + output.stderr)[-600:]
        assert output.exit
        self.log.end_command(failed=bool(output.exit.code))
        if output.exit.code:
            cause = output.exit.memory_note(self.space.sandbox.memory_mib)
            if explains and said and not cause:
                raise Invalid(said.decode(errors="replace").strip())
            raise Invalid(f"the command ended with {output.exit.code}{f': {cause}' if cause else ''}")

    def _require_folder(self, path: str, user: str) -> None:
        try:
            self.space.stat(path, user="root")
        except Problem:
            self.space.mkdir(path, user=user)

    def _copy(self, step: dict[str, Any], needed_next: str) -> None:
        if self.unpacked != step["upload"]:
            self.space.unpack(CONTEXT, uploads.read(self.job.contexts.get(id=step["upload"])), user="root")
            self.unpacked = step["upload"]
        self.space.copy(CONTEXT, step["sources"], step["destination"], owner=step["owner"], mode=step["mode"])
        if needed_next != self.unpacked:
            self.space.remove(CONTEXT, user="root")
            self.unpacked = ""
