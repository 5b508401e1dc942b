"""The launcher's side of a sandbox in namespaces."""

import os
import subprocess
import sys
import time
from pathlib import Path

import rootfs
from appliance.errors import Unavailable
from appliance.images import build_guest
from appliance.images.cache import KEEP_UNUSED_SECONDS, cached
from appliance.images.guest import find_interpreter
from appliance.machines.cell import AGENT_SOCKET, EGRESS_SOCKET, IMAGE, STATE
from appliance.machines.processes import Process
from appliance.machines.programs import find_program, run_program

INIT = str(Path(__file__).with_name("init.py"))
# What the agent itself must not have, because no namespace confines it.
HOST_WIDE = "-sys_time,-sys_boot,-sys_module,-sys_rawio,-sys_resource,-mknod"


def unshare(*namespaces):
    """The start of a command that runs as root, or else as the root of a user namespace."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user", "--map-auto"]
    return [find_program("unshare", "util-linux"), *as_root, *namespaces]


def unpacked_base():
    """The files of the image `base`. The built-in images are unpacked once, and shared by all sandboxes."""
    trial = subprocess.run(unshare("--mount", "--net", "--pid", "--fork", "true"), capture_output=True, text=True)
    if trial.returncode:
        raise Unavailable(
            "sandboxes without a VM need root, or user namespaces and a range of ids in /etc/subuid and /etc/subgid: "
            + trial.stderr.strip()
        )
    guest = build_guest()
    if interpreter := find_interpreter():
        _unpacked(interpreter.file, interpreter.digest)
    return _unpacked(guest.base_image, guest.base_digest)


def _unpacked(image, digest):
    def unpack(folder):
        # Outside the namespace, an ordinary user cannot remove the files of subordinate ids.
        stale = [one for one in folder.parent.glob("[!.]*") if one.stat().st_mtime < time.time() - KEEP_UNUSED_SECONDS]
        run_program(*unshare(), "rm", "-rf", *stale)
        folder.chmod(0o700)  # The image has setuid programs.
        options = ["-quiet", "-no-progress", "-no-xattrs", "-dest", folder / "root"]
        run_program(*unshare(), "unsquashfs", *options, "-excludes", image, "dev")

    return cached("test-roots", digest.removeprefix("sha256:")[:20], unpack) / "root"


class Namespaces:
    """A `Runtime` whose templates are empty, since starting afresh is as quick as a restore."""

    name, version, processor, handshake = "namespaces", "1.0", "the host's", False

    def __init__(self):
        self._unpacked = {build_guest().base_digest: str(unpacked_base())}
        if interpreter := find_interpreter():
            self._unpacked[interpreter.digest] = str(_unpacked(interpreter.file, interpreter.digest))

    def jail(self, folder):
        return folder / "root"

    def version_running(self, cell):
        return self.version

    def boot(self, cell, shape, template):
        with cell.listen(AGENT_SOCKET, cell.jail) as listener:
            command = [
                *("/usr/bin/env", "PATH=/usr/sbin:/usr/bin:/sbin:/bin", "LANG=C.UTF-8"),
                f"PYTHONPATH={Path(rootfs.__file__).parents[1]}",
                *unshare("--mount", "--net", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"),
                *("setpriv", f"--bounding-set={HOST_WIDE}", sys.executable, "-SP", INIT),
                *(cell.id, self._unpacked.get(shape.image, IMAGE), str(shape.disk_mib)),
                *(str(listener.fileno()), EGRESS_SOCKET),
            ]
            cell.processes.append(Process.spawn(command, cell.jail, cell.console, [listener.fileno()]))

    def restore(self, cell, shape):
        self.boot(cell, shape, template=False)

    def save(self, cell, shape, target, template):
        if not template:
            raise Unavailable("a sandbox in namespaces cannot be paused or forked; mark the test `vm`")
        (target / STATE).touch()

    def resume(self, cell):
        """Nothing was paused."""
