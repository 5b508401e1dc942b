"""Runs each target under atheris for a bounded time. An input that breaks one is left in build/fuzz/."""

import argparse
import subprocess
import sys
from pathlib import Path

FOLDER = Path("build/fuzz")


def fuzz(name, seconds):
    import atheris

    with atheris.instrument_imports(include=["appliance"]):
        from tests.fuzz import targets

    target, corpus = getattr(targets, name), FOLDER / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(targets.SEEDS[target]):
        (corpus / f"seed-{number}").write_bytes(seed)
    options = [f"-max_total_time={seconds}", "-max_len=2048", "-timeout=10", f"-artifact_prefix={FOLDER}/{name}-"]
    atheris.Setup([name, str(corpus), *options], target)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help="by default, all")
    parser.add_argument("--seconds", type=int, default=20, help="for each target")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error("--seconds must be 1 or more")
    if options.child:  # libFuzzer ends its process, so each target needs its own.
        return fuzz(options.targets[0], options.seconds)

    from tests.fuzz.targets import SEEDS

    known, failed = [target.__name__ for target in SEEDS], False
    if not set(options.targets) <= set(known):
        parser.error(f"the targets are: {', '.join(known)}")
    for name in options.targets or known:
        command = [sys.executable, "-m", "tests.fuzz", "--child", name, f"--seconds={options.seconds}"]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
        lines = [line for line in done.stdout.splitlines() if not line.startswith(("#", "INFO", '"'))]
        print(f"{name}:", "\n".join(["FAILED", *lines[-30:]]) if done.returncode else lines[-1], flush=True)
        failed = failed or bool(done.returncode)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
