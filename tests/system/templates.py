"""Spares each test appliance the two cold boots of its first task, by giving it a template that was made once."""

import fcntl
import os
import shutil
import tempfile
import time
from pathlib import Path

from appliance.images import build_guest
from appliance.layout import cache_folder
from appliance.machines.templates import build_template
from tests.machines.launchers import RunningLauncher, new_id


def lend(layout):
    """The launcher checks a template as it checks its own, and boots cold if this one is stale."""
    shelves = cache_folder() / "test-templates"
    shelves.mkdir(parents=True, exist_ok=True)
    layout.create()
    if shelves.stat().st_dev != layout.snapshots.stat().st_dev:
        return
    shelf = shelves / build_guest().key
    with open(shelves / ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not shelf.exists():
            for stale in shelves.glob("[!.]*"):
                if time.time() - stale.stat().st_mtime > 86400:
                    shutil.rmtree(stale)
            with tempfile.TemporaryDirectory() as scratch, RunningLauncher(Path(scratch)) as launcher:
                build_template(launcher, new_id(), launcher.shape)
                shutil.copytree(launcher.layout.snapshots, shelf, copy_function=os.link)
        shutil.copytree(shelf, layout.snapshots, copy_function=os.link, dirs_exist_ok=True)
