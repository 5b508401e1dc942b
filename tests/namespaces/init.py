"""Process 1 of a sandbox in namespaces. It does what rootfs/init/system.sh does in a VM, and then runs the agent.

All that it mounts is in memory and in its own mount namespace, and so ends with it. The clock, the kernel's generator
and cgroups belong to the whole host, so they are left alone.
"""

import asyncio
import ctypes
import os
import socket
import subprocess
import sys
from functools import partial

from rootfs.agent import identity, linux, reaper, startup

READ_ONLY, REMOUNT, BIND = 0x1, 0x20, 0x1000
PR_CAPBSET_DROP = 24
# What root in the workload keeps: chown, dac_override, fowner, fsetid, kill, setgid, setuid, setpcap,
# net_bind_service, net_raw, sys_chroot and audit_write. None of them can change a mount.
CAPABILITIES = {0, 1, 3, 4, 5, 6, 7, 8, 10, 13, 18, 29}


class NoCgroups:
    def create(self):
        return "", os.open("/dev/null", os.O_WRONLY)

    def kill(self, name):
        pass

    release = kill

    def met_oom_kill(self, name):
        return False


async def dial(path):
    stream = socket.socket(socket.AF_UNIX)
    try:
        stream.setblocking(False)
        await asyncio.get_running_loop().sock_connect(stream, path)
    except BaseException:
        stream.close()
        raise
    return stream


def mount(target, kind, options="", flags=0):
    os.makedirs(target, exist_ok=True)
    linux.mount(kind, target, kind, flags, options)


def make_read_only(target):
    # A user namespace refuses a remount that would clear one of the host's flags.
    kept = os.statvfs(target).f_flag & linux.MS_NOSUID_NODEV_NOEXEC
    linux.mount("none", target, flags=REMOUNT | BIND | READ_ONLY | kept)


def mount_devices(folder):
    mount(folder, "tmpfs", "mode=755")
    for device in ("null", "zero", "full", "random", "urandom", "tty"):
        open(f"{folder}/{device}", "x").close()
        linux.mount(f"/dev/{device}", f"{folder}/{device}", flags=BIND)
        make_read_only(f"{folder}/{device}")  # Its mode and owner are the host's.
    mount(f"{folder}/pts", "devpts", "newinstance,gid=5,mode=620,ptmxmode=666")
    mount(f"{folder}/shm", "tmpfs", "mode=1777,size=256m")
    os.symlink("pts/ptmx", f"{folder}/ptmx")
    for name, target in (("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")):
        os.symlink(f"/proc/self/fd{target}", f"{folder}/{name}")


def mount_workload(image, disk_mib):
    """`image` is a folder, or a squashfs file to unpack."""
    if not os.path.isdir(image):
        mount("image", "tmpfs", "mode=755")
        unpack = ["unsquashfs", "-quiet", "-no-progress", "-no-xattrs", "-force", "-dest", "image", "-excludes"]
        subprocess.run([*unpack, image, "dev"], check=True)
        image = "image"
    mount("disk", "tmpfs", f"size={disk_mib}m")
    for folder in ("upper", "work"):
        os.mkdir(f"disk/{folder}")
    mount("workload", "overlay", f"lowerdir={image},upperdir=disk/upper,workdir=disk/work,userxattr")
    for folder in ("workload/proc", "workload/sys", "workload/dev"):
        if os.path.islink(folder) or os.path.isfile(folder):
            os.unlink(folder)
    os.makedirs("workload/proc", exist_ok=True)
    mount("workload/sys", "sysfs", flags=READ_ONLY | linux.MS_NOSUID_NODEV_NOEXEC)
    mount_devices("workload/dev")
    if not os.path.lexists("workload/tmp"):
        os.mkdir("workload/tmp")
        os.chmod("workload/tmp", 0o1777)


def enter_and_confine(enter, root):
    """Runs in the workload's first process. Its /proc is the host kernel's, with /proc/sys and /proc/sysrq-trigger."""
    enter(root)
    make_read_only("/proc")
    prctl = ctypes.CDLL(None).prctl
    with open("/proc/sys/kernel/cap_last_cap") as last:
        for capability in set(range(int(last.read()) + 1)) - CAPABILITIES:
            if prctl(PR_CAPBSET_DROP, capability, 0, 0, 0):
                raise PermissionError(f"the capability {capability} could not be dropped")


def main(vm_id, image, disk_mib, listener, egress):
    """The launcher knows a sandbox's processes by `vm_id` among their arguments."""
    if os.getpid() != 1:
        sys.exit("this must be the first process of namespaces of its own")
    os.umask(0o022)
    identity.set_clock = identity.reseed = lambda *_: None
    reaper._enter = partial(enter_and_confine, reaper._enter)
    socket.sethostname("sandbox")
    mount_workload(image, disk_mib)
    mount("spool", "tmpfs")
    listen = partial(socket.socket, fileno=int(listener))
    startup.run(os.path.abspath("workload"), "spool", NoCgroups(), listen, partial(dial, egress))


if __name__ == "__main__":
    main(*sys.argv[1:])
