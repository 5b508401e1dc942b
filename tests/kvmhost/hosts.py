"""Runs a command, from the top of the checkout and as root, on a host that has KVM and Firecracker."""

import compileall
import os
import platform
import re
import shlex
import shutil
import stat
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from appliance.errors import Unavailable
from appliance.images import build_guest
from appliance.machines import host
from appliance.machines.programs import find_program, run_program
from appliance.machines.qemu import clock_arguments, find_qemu
from tests.kvmhost import INSIDE, binaries
from tests.kvmhost.root import GROUP, PASSWD, build_root

CHECKOUT = Path(__file__).parents[2]
CARRIED = ("appliance", "webui", "rootfs", "tests", "examples", "pyproject.toml")

# QEMU emulates AMD's virtualisation. In a family that Linux does not know, the nested guests skip the costliest of
# their defences against speculation. AVX must stay on: without it, a nested guest dies at its first signal.
CPU = "EPYC,check=off,+svm,+npt,family=32"
NO_AVX = "GLIBC_TUNABLES=glibc.cpu.hwcaps=-AVX2,-AVX_Fast_Unaligned_Load"  # QEMU emulates it slowly.


def quick_kernel(slow_clock):
    """Arguments for an emulated host's kernel. Its clock runs `slow_clock` times slower than ours."""
    clock = re.sub(r"(?<=khz=)\d+", lambda rate: str(int(rate[0]) * slow_clock), clock_arguments())
    # Without random addresses, QEMU can reuse for one process the code that it translated for another.
    return f"console=ttyS0 quiet mitigations=off init_on_alloc=0 norandmaps {clock}"


def is_direct():
    """Whether this very host will do. The appliance's other users must be able to reach the code."""
    fit = all(fact.ok for fact in host.facts() if fact.name in ("KVM", "cgroups", "root"))
    places = (CHECKOUT / "tests", Path(sys.prefix) / "bin", Path(sys.executable).resolve())
    return fit and all(folder.stat().st_mode & stat.S_IXOTH for place in places for folder in place.parents)


def obstacle():
    """Why Firecracker cannot be run from here, or nothing."""
    if is_direct() or platform.machine() == "x86_64":
        return ""
    return (
        f"FIRECRACKER WAS NOT TESTED: this {platform.machine()} host does not give root a usable KVM, "
        "and the emulated KVM host exists only for x86_64"
    )


def run(command, results, output=None, timeout=1800, memory_mib=3072, slow_clock=1):
    """Returns the command's exit code. It finds `python` on its PATH, and a folder for its files in $RESULTS.

    Those files end up in the folder `results`. What it prints goes to the open file `output`, else to our stdout.

    An emulated host's clock runs `slow_clock` times slower than ours. Timer ticks and polling then leave its CPU to the
    work, and timeouts meant for real hardware hold. Leave it at 1 to measure anything.
    """
    if why := obstacle():
        raise Unavailable(why)
    results.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix="fumehood-kvm-", dir="/var/tmp" if Path("/var/tmp").exists() else None
    ) as name:
        if is_direct():
            return _run_here(command, Path(name), results, output, timeout)
        return _run_emulated(command, Path(name), results, output, timeout, memory_mib, slow_clock)


def _run_here(command, work, results, output, timeout):
    # The test's users exist only in a mount namespace, so that this host's accounts stay as they are.
    for file, added in (("passwd", PASSWD), ("group", GROUP)):
        (work / file).write_text(Path("/etc", file).read_text() + added)
        (work / file).chmod(0o644)
    script = 'mount -o bind "$0/passwd" /etc/passwd && mount -o bind "$0/group" /etc/group && exec "$@"'
    # A jail cannot lie on a nodev mount, as /tmp often is.
    (work / "tmp").mkdir()
    (work / "tmp").chmod(0o1777)
    work.chmod(0o755)
    variables = {
        INSIDE: "direct",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "TMPDIR": str(work / "tmp"),
        "RESULTS": str(results.absolute()),
        "FUMEHOOD_FIRECRACKER": str(binaries.for_this_host()),
    }
    wrapped = [find_program("unshare", "util-linux"), "--mount", "sh", "-c", script, work, *command]
    streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
    return subprocess.run(wrapped, cwd=CHECKOUT, env=os.environ | variables, timeout=timeout, **streams).returncode


def _run_emulated(command, work, results, output, timeout, memory_mib, slow_clock):
    guest = build_guest()
    _make_disk(work, guest, f"export {INSIDE}=emulated {NO_AVX}\nexec {shlex.join(map(str, command))}\n")
    with open(work / "results", "wb") as file:
        file.truncate(256 << 20)
    drives = [f"file={build_root(guest)},readonly=on", "file=disk,cache=unsafe", "file=results"]
    arguments = f"panic=-1 reboot=t pci=off {quick_kernel(slow_clock)}"
    qemu = [find_qemu(), "-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-accel", "tcg"]
    # One CPU: with two, QEMU can run stale code while the kernel patches itself, as it does for each VM, and it panics.
    qemu += ["-M", "microvm", "-cpu", CPU, "-smp", "1", "-m", str(memory_mib)]
    qemu += ["-kernel", guest.kernel, "-initrd", guest.initramfs, "-append", arguments, "-serial", "file:console"]
    for number, drive in enumerate(drives):
        qemu += ["-drive", f"if=none,format=raw,id=d{number},{drive}", "-device", f"virtio-blk-device,drive=d{number}"]
    qemu += ["-chardev", "stdio,id=out,signal=off", "-device", "virtio-serial-device"]
    qemu += ["-device", "virtserialport,chardev=out,nr=1"]
    # At the end of its input QEMU would tell the guest that nobody reads the output, so the input never ends.
    silence, unused = os.pipe()
    with open(work / "qemu.log", "wb") as log, open(silence), open(unused, "w"):
        try:
            subprocess.run(qemu, cwd=work, stdin=silence, stdout=output, stderr=log, timeout=timeout)
            with tarfile.open(work / "results") as tar:
                left = {Path(member.name).name: tar.extractfile(member).read() for member in tar if member.isfile()}
            status = int(left.pop(".status"))
        except (subprocess.TimeoutExpired, tarfile.TarError, KeyError):
            said = "".join(
                file.read_text(errors="replace")[-3000:] for file in (*work.glob("console"), work / "qemu.log")
            )
            raise Unavailable(f"the emulated KVM host crashed, or did not finish within {timeout} s:\n{said}") from None
    for name, content in left.items():
        (results / name).write_bytes(content)
    return status


def _make_disk(work, guest, job):
    files = work / "files"
    (files / "fumehood").mkdir(parents=True)
    for source in (CHECKOUT / name for name in CARRIED):
        if source.exists():
            (shutil.copytree if source.is_dir() else shutil.copy)(source, files / "fumehood" / source.name)
    compileall.compile_dir(files / "fumehood", quiet=2)
    (files / "firecracker").mkdir()
    for program in ("firecracker", "jailer"):
        shutil.copy(binaries.for_emulated_host() / program, files / "firecracker")
    (files / "job").write_text(job)
    for path in files.rglob("*"):
        path.chmod(0o755)
    guest.export(files / "guest")
    options = ["-q", "-t", "ext4", "-O", "^has_journal,^metadata_csum", "-E", "lazy_itable_init=1,nodiscard"]
    run_program(find_program("mke2fs", "e2fsprogs"), *options, "-d", files, work / "disk", "32G")
    shutil.rmtree(files)
