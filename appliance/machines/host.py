"""Inspects this host, and chooses its runtime."""

import os
import platform
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from appliance.environment import host_settings
from appliance.errors import Invalid, Unavailable, nearest
from appliance.machines import cgroups
from appliance.machines.firecracker import Firecracker
from appliance.machines.programs import find_program
from appliance.machines.qemu import Qemu, find_qemu
from appliance.machines.runtime import Runtime

SETTINGS = ("auto", "firecracker", "qemu")


@dataclass(frozen=True)
class Fact:
    """One thing that the runtime `needed_by` needs. `remedy` says how to get it when it is not `ok`."""

    name: str
    needed_by: str
    ok: bool
    found: str
    remedy: str


def facts() -> list[Fact]:
    return [kvm(), _firecracker(), _cgroups(), _root(), _qemu()]


def choose_runtime(setting: str = "auto") -> str:
    """Choose the runtime. `auto` is Firecracker where it can run, else QEMU; a named one is never replaced."""
    if setting not in SETTINGS:
        raise Invalid(f'the runtime must be auto, firecracker or qemu, not "{setting}"{nearest(setting, SETTINGS)}')
    if setting != "qemu":
        lacking = [fact for fact in facts() if fact.needed_by == "firecracker" and not fact.ok]
        if not lacking:
            return "firecracker"
        if setting == "firecracker":
            causes = "; ".join(f"{fact.found} ({fact.remedy})" for fact in lacking)
            raise Unavailable(f"Firecracker cannot run here: {causes}")
    find_qemu()
    return "qemu"


def open_runtime(setting: str) -> Runtime:
    find_program("mke2fs", "e2fsprogs")
    if choose_runtime(setting) == "qemu":
        return Qemu()
    folder = firecracker_folder()
    assert folder
    return Firecracker(folder)


def firecracker_folder() -> Path | None:
    """Find the folder with both programs: FUMEHOOD_FIRECRACKER, else the one on PATH with the jailer, or None."""
    jailer = shutil.which("jailer")
    name = host_settings.FIRECRACKER or os.path.dirname(jailer or "")
    whole = name and all(os.access(Path(name) / program, os.X_OK) for program in ("firecracker", "jailer"))
    return Path(name).absolute() if whole else None


def memory_mib() -> tuple[int, int]:
    """Return the host's total memory, and how much of it is available."""
    fields = dict(re.findall(r"^(MemTotal|MemAvailable): +(\d+)", Path("/proc/meminfo").read_text(), re.MULTILINE))
    return int(fields["MemTotal"]) // 1024, int(fields["MemAvailable"]) // 1024


def kvm() -> Fact:
    remedy = "turn on hardware virtualisation in the firmware, or nested virtualisation if this host is a VM"
    # Some clouds offer a /dev/kvm that works without the CPU's help, on which a stock kernel never finishes booting.
    if platform.machine() == "x86_64" and not re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text()):
        return Fact("KVM", "firecracker", False, "the CPU offers neither vmx nor svm", remedy)
    try:
        os.close(os.open("/dev/kvm", os.O_RDWR))
    except PermissionError:
        return Fact("KVM", "firecracker", False, "this user may not open /dev/kvm", "run as root")
    except OSError as error:
        return Fact("KVM", "firecracker", False, f"/dev/kvm does not open: {error.strerror}", remedy)
    return Fact("KVM", "firecracker", True, "/dev/kvm is usable", remedy)


def _firecracker() -> Fact:
    folder, named = firecracker_folder(), host_settings.FIRECRACKER
    found = f"in {folder}" if folder else f"firecracker and jailer are not both {f'in {named}' if named else 'on PATH'}"
    remedy = "install from a bundle, or name a folder that has the makers' two programs in FUMEHOOD_FIRECRACKER"
    return Fact("Firecracker", "firecracker", bool(folder), found, remedy)


def _cgroups() -> Fact:
    missing = cgroups.missing_controllers()
    found = f"cgroup v2 lacks the controllers {', '.join(missing)}" if missing else "cgroup v2, with its controllers"
    return Fact("cgroups", "firecracker", not missing, found, "boot with systemd.unified_cgroup_hierarchy=1")


def _root() -> Fact:
    root = os.geteuid() == 0
    found = "running as root" if root else "the jailer needs root"
    return Fact("root", "firecracker", root, found, "run the launcher as root, as an installed appliance does")


def _qemu() -> Fact:
    try:
        return Fact("QEMU", "qemu", True, find_qemu(), "")
    except Unavailable as error:
        found, _, remedy = str(error).partition("; ")
        return Fact("QEMU", "qemu", False, found, remedy)
