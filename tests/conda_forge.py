"""Programs from conda-forge, installed once by micromamba and kept in the cache."""

import hashlib
import shutil
import subprocess

import pytest

from appliance.layout import cache_folder

IN_GUEST = "/home/user/tools"


def installed(*packages, to_run_in=None):
    """The folder of an environment with these packages. Its programs work there, or else in `to_run_in`."""
    key = (*packages, to_run_in) if to_run_in else packages
    folder = cache_folder() / "tests" / f"conda-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"
    complete = folder / ".complete"
    if not complete.exists():
        if not shutil.which("micromamba"):
            pytest.fail(f"micromamba is not on the PATH; it is needed to install {', '.join(packages)}")
        shutil.rmtree(folder, ignore_errors=True)
        options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix", folder]
        options += ["--relocate-prefix", to_run_in] if to_run_in else []
        subprocess.run(["micromamba", "create", *options, *packages], check=True)
        complete.touch()
    return folder


def packed(packages, parts):
    """A tar of these parts of the environment, to unpack in a guest at IN_GUEST."""
    folder = installed(*packages, to_run_in=IN_GUEST)
    archive = folder / f"parts-{hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}.tar"
    if not archive.exists():
        names = [path.relative_to(folder) for part in parts for path in folder.glob(part)]
        draft = archive.with_suffix(".draft")
        subprocess.run(["tar", "--create", "--hard-dereference", "--file", draft, *names], cwd=folder, check=True)
        draft.rename(archive)
    return archive
