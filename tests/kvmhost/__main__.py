"""`python -m tests.kvmhost PATH...` runs those tests under Firecracker, and `... -- COMMAND...` runs a command there.

Files that a command writes to $RESULTS end up in build/kvmhost/.
"""

import signal
import sys

from appliance.errors import Problem
from tests.kvmhost import hosts
from tests.kvmhost.suites import PYTEST

if __name__ == "__main__":
    arguments = sys.argv[1:]
    if not arguments:
        sys.exit(__doc__)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the host and its disk go too.
    try:
        command = arguments[1:] if arguments[0] == "--" else [*PYTEST, *arguments]
        sys.exit(hosts.run(command, hosts.CHECKOUT / "build" / "kvmhost"))
    except Problem as problem:
        sys.exit(f"fumehood: {problem}")
