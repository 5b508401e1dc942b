"""Where each release's record lies, and how to run a program with a release's own code."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

HERE = Path(__file__).parent
REPOSITORY = HERE.parent.parent
RECORDS = sorted(folder for folder in (HERE / "records").glob("*") if folder.is_dir())


def check_out(commit, folder):
    """Unpacks the tree of a commit into `folder`."""
    done = subprocess.run(["git", "archive", commit], cwd=REPOSITORY, capture_output=True)
    assert done.returncode == 0, f"this needs a clone that has the commit {commit}: {done.stderr.decode()}"
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder


def run_with(tree, script, *arguments):
    """What a script of this folder prints when `appliance`, `webui` and `tests` are those of `tree`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("FUMEHOOD_", "DJANGO_"))}
    inherited |= {name: os.environ[name] for name in ("FUMEHOOD_CACHE",) if name in os.environ}
    command = [sys.executable, "-P", HERE / script, *arguments]
    done = subprocess.run(command, cwd=tree, env=inherited | {"PYTHONPATH": str(tree)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
