"""`python -m tests.bundle_python FOLDER`: an empty virtual environment on the Python that a bundle runs.

That is Debian 13's, with its OpenSSL and SQLite. It is unpacked and not installed, so it works on Debian 12 too.
"""

import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from appliance.bundle.debs import Archive


def main(folder):
    with tempfile.TemporaryDirectory() as scratch:
        unpacked = Path(Archive(Path(scratch), print).python()[3]).parents[1]
    shutil.rmtree(folder, ignore_errors=True)
    usr = shutil.copytree(unpacked, folder / "usr", symlinks=True)
    libraries = usr / "lib" / "x86_64-linux-gnu"
    loader = shlex.join(map(str, [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries]))
    (folder / "pyvenv.cfg").write_text(f"home = {usr / 'bin'}\ninclude-system-site-packages = false\n")
    (folder / "bin").mkdir()
    python = folder / "bin" / "python"
    python.write_text(f'#!/bin/sh\nexec {loader} --argv0 "$0" {shlex.quote(str(usr / "bin" / "python3"))} "$@"\n')
    python.chmod(0o755)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
