"""Records a release with its own code: `python -m tests.compat COMMIT`."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from tests.compat.releases import HERE, REPOSITORY, check_out, run_with

# One line for each entry at this depth keeps a record short, and a search in it useful.
DEPTH = {"openapi": 3}


def lines(value, depth):
    if not depth or not isinstance(value, dict):
        return json.dumps(value, sort_keys=True)
    entries = [f"{json.dumps(key)}: {lines(value[key], DEPTH.get(key, depth - 1))}" for key in sorted(value)]
    return "{\n" + ",\n".join(entries) + "\n}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="the release's commit or tag")
    parser.add_argument("--only-interfaces", action="store_true", help="leave its stored data as it is")
    options = parser.parse_args()
    commit = subprocess.check_output(["git", "rev-parse", f"{options.commit}^{{commit}}"], cwd=REPOSITORY, text=True)
    with tempfile.TemporaryDirectory() as scratch:
        tree = check_out(commit.strip(), Path(scratch))
        interfaces = json.loads(run_with(tree, "describe.py")) | {"commit": commit.strip()}
        folder = HERE / "records" / interfaces["version"]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "interfaces.json").write_text(lines(interfaces, 2) + "\n")
        if not options.only_interfaces:
            run_with(tree, "populate.py", folder)
    print(f"Wrote {folder}")


main()
