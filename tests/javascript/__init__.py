"""Runs programs that use E2B's JavaScript SDKs, at the versions that package-lock.json pins.

To change a version, edit package.json and run `npm install --package-lock-only` in this folder.
"""

import json
import shutil
import subprocess
from pathlib import Path

import playwright

from appliance.images.cache import cached, fingerprint
from appliance.machines.programs import find_program

HERE = Path(__file__).parent
MANIFESTS = ("package.json", "package-lock.json", ".npmrc")
# Debian 12's Node is too old for the SDKs. Playwright's is pinned with the other Python packages.
NODE = Path(playwright.__file__).parent / "driver" / "node"


def installed():
    """The cached folder that has the packages in its node_modules."""

    def install(folder):
        for name in MANIFESTS:
            shutil.copy(HERE / name, folder)
        subprocess.run(
            [find_program("npm", "npm"), "ci", "--no-audit", "--no-fund", "--silent"], cwd=folder, check=True
        )

    return cached("test-javascript", fingerprint(*((HERE / name).read_bytes() for name in MANIFESTS)), install)


def run(program, env, timeout=300):
    """Run a file of this folder with no variables but `env`, and return the JSON that it printed."""
    done = subprocess.run(
        [NODE, "--input-type=module"],
        input=(HERE / program).read_text(),
        cwd=installed(),  # A program on standard input imports from the working directory.
        env=env,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
