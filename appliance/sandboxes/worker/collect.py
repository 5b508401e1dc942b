"""Takes the last output and the artifacts of a task that is ending, and gives it its final state."""

import os
import shutil
import signal
import time
from typing import Any

from appliance import environment
from appliance.errors import NotFound, Problem, TooLarge
from appliance.machines.client import LauncherDown
from appliance.machines.guest import Exit, Guest, GuestFault
from appliance.sandboxes import host, outputs, transitions
from appliance.sandboxes.models import Sandbox
from appliance.sandboxes.states import State
from appliance.sandboxes.worker.follow import outcome
from appliance.sandboxes.worker.spool import COMMAND_ID, Spool

MAX_ARTIFACTS = 1000
MAX_ARTIFACT_BYTES = 1 << 30
DRAIN_SECONDS = 30
KILLED = 128 + signal.SIGKILL  # Perhaps by an earlier try at this step.


def collect(task: Sandbox) -> None:
    state, notes = task.ending, [task.error]
    results: dict[str, Any] = {"artifacts": []}
    spool, drained = Spool(task), task.exit_code is not None
    try:
        # Work that policy stopped is not given long to answer.
        with host.guest(task.vm_id, patience=1 if state == State.STOPPED else 10) as guest:
            exit, drained = _kill_and_drain(guest, spool), True
            if state == State.TIMED_OUT and exit and exit.seconds < task.timeout and exit.code != KILLED:
                # It had ended in time, while no worker was there to see it.
                state, notes, results["exit_code"] = outcome(exit), [], exit.code
            if task.artifact_globs and state != State.STOPPED:
                _fetch_artifacts(guest, task, results["artifacts"], notes)
    except LauncherDown:
        raise
    except (Problem, OSError) as error:
        spool.truncated |= not drained and not isinstance(error, NotFound)
        if task.artifact_globs and state not in (State.ERROR, State.STOPPED):
            notes.append(f"its artifacts could not all be collected: {error}")
    spool.close()
    error_text = "; ".join(filter(None, notes))
    transitions.finish(task, state, error_text, truncated=task.truncated or spool.truncated, **results)


def _kill_and_drain(guest: Guest, spool: Spool) -> Exit | None:
    """Returns the exit if the command had ended by itself."""
    was_running = guest.signal(COMMAND_ID, signal.SIGKILL)
    deadline = time.monotonic() + DRAIN_SECONDS
    while time.monotonic() < deadline:
        if exit := spool.pull(guest, 1).exit:
            return None if was_running or exit.timed_out else exit
    spool.truncated = True
    return None


def _fetch_artifacts(guest: Guest, task: Sandbox, fetched: list[dict[str, Any]], notes: list[str]) -> None:
    seconds = environment.number("COLLECT_SECONDS", 300)
    host.launcher().set_time_left(task.vm_id, seconds)  # Bounds a guest that dribbles its files.
    entries = guest.glob(task.artifact_globs, most=MAX_ARTIFACTS + 1)
    if len(entries) > MAX_ARTIFACTS:
        notes.append(f"more than {MAX_ARTIFACTS} files matched its artifacts, and the rest were left")
    folder = outputs.artifact_folder(task)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    room, left_out = MAX_ARTIFACT_BYTES, []
    for name, entry in list(entries.items())[:MAX_ARTIFACTS]:
        path = folder / str(len(fetched))  # The guest chose the name, so it never becomes a path here.
        try:
            with guest.get(entry.path, room) as download, open(path, "wb") as file:
                for piece in download:
                    host.require_room(len(piece))
                    file.write(piece)
                file.flush()
                os.fsync(file.fileno())
                size = file.tell()
        except (GuestFault, LauncherDown):
            raise
        except Problem as error:
            path.unlink(missing_ok=True)
            cause = "past the limit of 1 GiB for all artifacts" if isinstance(error, TooLarge) else error
            left_out.append(f"{name[:200]!r} ({cause})")
        else:
            fetched.append({"path": name, "size": size})
            room -= size
    if left_out:
        notes.append(f"{len(left_out)} of its artifacts were left out, the first being {left_out[0]}")
