"""Python clients that the base image lacks, fetched once by the host's pip and packed for a guest."""

import hashlib
import platform
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from appliance.layout import cache_folder

PACKAGES = ("httpx==0.28.1", "openai==1.55.3", "redis==5.2.1", "requests==2.32.3", "uv==0.5.31")
GUEST_PYTHON = "3.13"


def packed_clients(packages=PACKAGES):
    """A tar to unpack on a guest's PYTHONPATH. It has uv in bin/."""
    digest = hashlib.sha256(repr((packages, GUEST_PYTHON)).encode()).hexdigest()[:16]
    path = cache_folder() / "tests" / f"clients-{digest}.tar.gz"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            tree, draft = Path(scratch, "tree"), Path(scratch, "draft")
            wheels = ["--only-binary=:all:", f"--python-version={GUEST_PYTHON}"]
            wheels += [f"--python-platform={platform.machine()}-manylinux_2_28"]
            pip = [Path(sys.executable).with_name("uv"), "pip", "install", "--quiet", "--target", tree]
            subprocess.run([*pip, *wheels, *packages], check=True)
            with tarfile.open(draft, "w:gz", compresslevel=1) as archive:
                archive.add(tree, ".")
            draft.rename(path)
    return path
