"""`python -m tests.kvmhost.prepare`: fetches and builds what the Firecracker tests need. It is silent when cached."""

import sys

from appliance.errors import Problem
from appliance.images import build_guest
from tests.kvmhost import binaries, hosts
from tests.kvmhost.root import build_root


def progress(step):
    print(step, file=sys.stderr)


def main():
    if why := hosts.obstacle():
        progress(why)
    elif hosts.is_direct():
        binaries.for_this_host(progress)
    else:
        binaries.for_emulated_host(progress)
        build_root(build_guest(progress), progress)


if __name__ == "__main__":
    try:
        main()
    except Problem as problem:
        sys.exit(f"fumehood: {problem}")
