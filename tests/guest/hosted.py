"""Runs the real agent on the host, in namespaces of its own, on a small image that holds only BusyBox.

The network namespace has no way out. The clock, the kernel's generator and cgroups belong to the whole host, so they
are left alone here, and are tested in real VMs.
"""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from appliance.machines.guest import Guest
from appliance.unixsockets import short_name
from rootfs.agent import identity, linux, startup

DISK_MIB = 48
REPOSITORY = Path(__file__).parents[2]


class Hosted:
    def __init__(self, folder, process):
        self.folder, self.process = folder, process
        self.guest = Guest(self.connect)

    def connect(self):
        connection = socket.socket(socket.AF_UNIX)
        try:
            with short_name(self.folder / "agent") as name:
                connection.connect(name)
        except OSError:
            connection.close()
            raise
        return connection

    @property
    def pid(self):
        return int(Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text())

    def peak_memory(self):
        return int(Path(f"/proc/{self.pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10

    def python(self, source):
        """Runs Python in the agent's network namespace, and returns what it printed."""
        as_root = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
        command = ["nsenter", f"--target={self.pid}", "--net", *as_root, sys.executable, "-Sc", source]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=60, check=True).stdout.strip()


@contextmanager
def hosted_agent(folder, files=None, source=REPOSITORY):
    """`files` (path: bytes) are added to the image. `source` is the folder that holds the agent's `rootfs`."""
    from tests.machines.launchers import eventually  # Not at the top: the agent's process runs this file too.

    for path, content in (files or {}).items():
        target = folder / "extra" / path.lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)
    as_root = [] if os.geteuid() == 0 else ["--map-root-user", "--map-auto"]
    namespaces = ["unshare", *as_root, "--mount", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    process = subprocess.Popen(
        [*namespaces, "setpriv", "--bounding-set=-sys_time", sys.executable, "-Sm", __name__],
        cwd=folder,
        env={"PYTHONPATH": f"{source}:{REPOSITORY}", "PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"},
        stdin=subprocess.DEVNULL,
    )
    try:
        hosted = Hosted(folder, process)
        eventually(lambda: (folder / "agent").exists() or process.poll() is not None)
        assert process.poll() is None, "the agent did not start; it needs root, or user namespaces and subordinate ids"
        hosted.guest.wait_ready(60)
        yield hosted
    finally:
        process.kill()
        process.wait()


class _NoCgroups:
    def create(self):
        return "", os.open("/dev/null", os.O_WRONLY)

    def kill(self, name):
        pass

    release = kill

    def met_oom_kill(self, name):
        return False


def _build_image():
    for folder in ("root", "spool"):
        os.mkdir(folder)
    linux.mount("image", "root", "tmpfs", options=f"size={DISK_MIB}m,mode=755")
    linux.mount("spool", "spool", "tmpfs")
    for folder in ("bin", "proc", "dev"):
        os.mkdir(f"root/{folder}")
    shutil.copy(shutil.which("busybox"), "root/bin")
    for program in set(subprocess.check_output(["busybox", "--list"], text=True).split()) - {"busybox"}:
        os.symlink("busybox", f"root/bin/{program}")
    linux.mount("dev", "root/dev", "tmpfs", options="mode=755")
    for device in ("null", "zero", "urandom", "tty"):
        Path(f"root/dev/{device}").touch()
        linux.mount(f"/dev/{device}", f"root/dev/{device}", flags=0x1000)
    os.mkdir("root/dev/pts")
    linux.mount("devpts", "root/dev/pts", "devpts", options="newinstance,ptmxmode=666")
    os.symlink("pts/ptmx", "root/dev/ptmx")
    os.symlink("/proc/self/fd/2", "root/dev/stderr")
    if os.path.exists("extra"):
        shutil.copytree("extra", "root", dirs_exist_ok=True)


def _listen():
    return socket.create_server("agent", family=socket.AF_UNIX, backlog=1024)


async def _dial():
    stream = socket.socket(socket.AF_UNIX)
    stream.setblocking(False)
    await asyncio.get_running_loop().sock_connect(stream, "egress")
    return stream


if __name__ == "__main__":
    identity.set_clock = identity.reseed = lambda *_: None
    _build_image()
    startup.run(os.path.abspath("root"), "spool", _NoCgroups(), _listen, _dial)
