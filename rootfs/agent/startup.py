"""Brings the agent's parts up, in the one order that works."""

import contextlib
import gc
import os
import socket
import sys
from collections.abc import Awaitable, Callable

from . import linux
from .cgroups import Cgroups
from .spawner import Spawner


def run(
    root: str,
    spool_folder: str,
    cgroups: Cgroups,
    listen: Callable[[], socket.socket],
    dial: Callable[[], Awaitable[socket.socket]],
) -> None:
    os.umask(0o022)
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("-1000")
    spawner = Spawner(root, cgroups)

    # Imported only now, so that the process that forks for every command stays small.
    from . import capture, server
    from .calls import Agent
    from .resolver import Resolver
    from .spool import Spool

    resolver = Resolver()
    capture.start(dial, resolver)
    spool = Spool(spool_folder)
    random_device = os.open("/dev/urandom", os.O_WRONLY)
    listener = listen()
    image = spawner.open_root()

    # From here on this thread, and those that it starts, see the image's files and no others. Links resolve as they
    # do for the workload. A late import would load the image's code, so there is nowhere left to import from.
    linux.unshare(linux.CLONE_FS)
    os.fchdir(image)
    os.chroot(".")
    sys.meta_path.clear()

    agent = Agent(spawner, spool, resolver, random_device)
    spawner.restock()
    gc.freeze()
    server.start(listener, agent.calls)
    spawner.wait()
    print("agent: the workload's first process has ended", file=sys.stderr, flush=True)
    os._exit(1)
