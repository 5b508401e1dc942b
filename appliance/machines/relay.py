"""The host's end of one QEMU guest's multiplexer. It is a process of its own, because it parses what a guest sends.

The launcher runs this file as a script, without site packages, so that it is up before QEMU is.
"""

import os
import resource
import socket
import sys


def main(vm_id: str, link: str, listener: str, target: str, uid: str) -> None:
    sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))))
    from rootfs.multiplexer import Multiplexer, Violation

    if int(uid) != os.geteuid():
        os.setgroups([])
        os.setgid(int(uid))
        os.setuid(int(uid))
    resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))
    # The launcher closes this pipe once the VM runs. QEMU would write into a guest that is still being restored.
    os.read(0, 1)
    try:
        Multiplexer(int(link), socket.socket(fileno=int(listener)), target, host=True).run()
    except Violation as error:
        sys.exit(f"VM {vm_id} broke the multiplexer's protocol: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
