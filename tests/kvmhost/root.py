"""The emulated host's root: this very Python with its packages, the few programs that the launcher runs, and KVM."""

import io
import os
import re
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

from appliance.images import kernel
from appliance.images.cache import cached, fingerprint, silent
from appliance.machines.programs import find_program, run_program

PACKAGES = Path(sysconfig.get_path("purelib"))
PYTHON = Path(sys.executable).resolve()
INIT = Path(__file__).with_name("init.sh")

# Large, and of no use in there. The checkout's own .pth file would point outside.
LEFT_OUT = re.compile(r"ansible|atheris|mypy|playwright|pip$|uv$|.*san_with_fuzzer|libclang|.*__mypyc|.*\.pth$")
LEFT_OUT_OF_STDLIB = re.compile(r"site-packages$|dist-packages$|test$|config-|idlelib$|tkinter$")

USERS = "fumehood-test"  # For FUMEHOOD_USERS.
GROUP = f"{USERS}:x:64900:\n"
PASSWD = "".join(
    f"{USERS}-{part}:x:{uid}:64900::/nonexistent:/bin/false\n"
    for uid, part in enumerate(("web", "worker", "gateway", "ingress"), 64901)
)


def build_root(guest, progress=silent):
    """A cached squashfs file. It boots from the guest's own kernel and initramfs."""
    installed = sorted(path.name for path in PACKAGES.glob("*.dist-info"))
    with open(guest.kernel, "rb") as file:
        key = fingerprint(
            sys.version, str(PYTHON), *installed, INIT.read_bytes(), Path(__file__).read_bytes(), file.read()
        )

    def build(folder):
        progress("emulated KVM host: packing Python and its packages")
        command = [find_program("sqfstar", "squashfs-tools"), "-quiet", "-no-progress", "-comp", "lz4"]
        command += ["-all-root", "-root-mode", "755", "-root-uid", "0", "-root-gid", "0", folder / "root.squashfs"]
        packer = subprocess.Popen(command, stdin=subprocess.PIPE)
        with packer, tarfile.open(fileobj=packer.stdin, mode="w|") as tar:
            _fill(Packer(tar), guest)
        assert packer.returncode == 0, "sqfstar failed"

    return cached("kvm-host", key, build, progress) / "root.squashfs"


class Packer:
    """Writes a tar that every user can read, wherever and however privately the files lie on this machine."""

    def __init__(self, tar):
        self.tar, self.seen, self.linked = tar, {Path("/")}, []

    def add(self, path, content=b"", kind=tarfile.REGTYPE, link="", mtime=0):
        path = Path(re.sub(r"^/(?=(lib|lib64|bin|sbin)/)", "/usr/", str(path)))
        if path not in self.seen:
            self.add(path.parent, kind=tarfile.DIRTYPE)
            self.seen.add(path)
            entry = tarfile.TarInfo(str(path)[1:])
            entry.type, entry.linkname, entry.size, entry.mode, entry.mtime = kind, link, len(content), 0o755, mtime
            self.tar.addfile(entry, io.BytesIO(content))

    def copy(self, source, target=None):
        # The time is kept because .pyc files are checked against it.
        content = source.read_bytes()
        self.add(target or source, content, mtime=int(source.stat().st_mtime))
        if content.startswith(b"\x7fELF"):
            self.linked.append(source)

    def copy_tree(self, source, target, left_out):
        for top in source.iterdir():
            if not left_out.match(top.name):
                for file in (top, *top.rglob("*")):
                    if file.is_file():
                        self.copy(file, target / file.relative_to(source))

    def copy_libraries(self):
        listing = subprocess.run(["ldd", *self.linked], capture_output=True, text=True, check=False).stdout
        for library in sorted(set(re.findall(r"(/\S+) \(0x", listing))):
            if not library.startswith(str(PACKAGES)):
                self.copy(Path(os.path.normpath(library)))


def _fill(packer, guest):
    for name in ("bin", "sbin", "lib", "lib64"):
        packer.add(f"/{name}", kind=tarfile.SYMTYPE, link=f"usr/{name}")
    for name in ("dev", "proc", "run", "srv", "sys"):
        packer.add(f"/{name}", kind=tarfile.DIRTYPE)
    packer.add("/tmp", kind=tarfile.SYMTYPE, link="srv/tmp")
    packer.add("/opt/fumehood/init/system.sh", INIT.read_bytes())
    packer.add("/etc/passwd", f"root:x:0:0::/srv/home:/bin/sh\n{PASSWD}".encode())
    packer.add("/etc/group", f"root:x:0:\n{GROUP}".encode())
    packer.add("/etc/hosts", b"127.0.0.1 localhost\n")

    with tempfile.TemporaryDirectory() as name:
        system = Path(name) / "system"
        wanted = ("usr/bin/busybox", "usr/lib/modules")
        run_program(
            find_program("unsquashfs", "squashfs-tools"), "-no-xattrs", "-d", system, guest.system_drive, *wanted
        )
        packer.add("/usr/bin/busybox", (system / "usr/bin/busybox").read_bytes())
        for number, module in enumerate(kernel.load_order(next((system / "usr/lib/modules").iterdir()), ["kvm-amd"])):
            packer.add(f"/modules/{number}-{module.name}", module.read_bytes())
    for applet in ("sh", "mount", "true", "env"):
        packer.add(f"/usr/bin/{applet}", kind=tarfile.SYMTYPE, link="busybox")
    for program, package in (("mke2fs", "e2fsprogs"), ("unshare", "util-linux")):
        packer.copy(Path(find_program(program, package)), f"/usr/bin/{program}")
    for data in ("/etc/mke2fs.conf", "/etc/ssl/certs/ca-certificates.crt", "/usr/share/zoneinfo/UTC"):
        if Path(data).exists():
            packer.copy(Path(data))

    stdlib = Path(sysconfig.get_path("stdlib"))
    packages = Path("/opt/venv") / PACKAGES.relative_to(sys.prefix)
    packer.copy(PYTHON)
    packer.copy_tree(stdlib, stdlib, LEFT_OUT_OF_STDLIB)
    packer.copy_tree(PACKAGES, packages, LEFT_OUT)
    packer.copy_libraries()
    packer.add(packages / "checkout.pth", b"/srv/fumehood\n")
    packer.add("/opt/venv/pyvenv.cfg", f"home = {PYTHON.parent}\ninclude-system-site-packages = false\n".encode())
    packer.add("/opt/venv/bin/python", kind=tarfile.SYMTYPE, link=str(PYTHON))
    packer.add("/opt/venv/bin/fumehood", b"#!/opt/venv/bin/python\nfrom appliance.cli.main import main\nmain()\n")
