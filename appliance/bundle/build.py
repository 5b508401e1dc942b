"""Gathers the parts of a bundle, and packs them."""

import fcntl
import platform
import shutil
import tarfile
import tempfile
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from appliance import images
from appliance.bundle import debs, inventory, manifest, vmm, wheels
from appliance.bundle.inventory import Component
from appliance.errors import Invalid, Unavailable
from appliance.images import debian, terminal
from appliance.images.cache import Progress, fingerprint
from appliance.images.firecracker import RELEASE, download
from appliance.images.guest import INTERPRETER, build_interpreter
from appliance.layout import cache_folder

CHECKOUT = Path(__file__).parents[2]


def build(
    output: Path,
    progress: Progress,
    *,
    source: Path = CHECKOUT,
    runtime: str = "firecracker",
    firecracker: Path | None = None,
    signing_key: Path | None = None,
) -> Path:
    """Writes a bundle for Debian 13 on x86_64 into the folder `output`, and returns its file."""
    _check(source, runtime, firecracker, signing_key)
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".bundle-", dir=output.absolute()) as temporary:
        work = Path(temporary)
        stage = work / "bundle"
        stage.mkdir()
        components = _add_firecracker(stage, firecracker, progress) if runtime == "firecracker" else []
        python = _add_debian(stage, runtime, progress)
        components += inventory.of_debian(debian.packages((stage / "debs" / "Packages").read_text()), "debs/")
        components += _add_installer(stage, source, python, progress)
        components += _add_release(stage, source, work, python, progress)
        components += _add_guest(stage, progress)
        shutil.copytree(source / "docs", stage / "docs")
        shutil.copyfile(source / "README.md", stage / "README.md")

        progress("Writing the SBOM, the notices and the manifest")
        version = _describe(stage, runtime, components)
        manifest.write(stage)
        if signing_key:
            manifest.sign(stage, signing_key)

        name = f"fumehood-{version}" + ("-qemu" if runtime == "qemu" else "")
        progress("Packing")
        with tarfile.open(work / "packed", "w") as archive:  # Its parts are compressed already.
            archive.add(stage, name, filter=_as_root)
        return (work / "packed").replace(output / f"{name}-debian13-x86_64.tar")


def _check(source: Path, runtime: str, firecracker: Path | None, signing_key: Path | None) -> None:
    if runtime not in debs.FOR_RUNTIME:
        raise Invalid(f"the runtime is firecracker or qemu, not {runtime!r}")
    for file in (firecracker, signing_key):
        if file and not file.exists():
            raise Invalid(f"{file} does not exist")
    if not (source / "ansible" / "install.sh").exists():
        raise Invalid(f"a bundle is built from a checkout of Fumehood, and {source} is not one; name one with --source")
    if platform.machine() != "x86_64":
        raise Unavailable(f"a bundle is for x86_64 and is built on it; this machine is {platform.machine()}")


def _add_firecracker(stage: Path, supplied: Path | None, progress: Progress) -> list[Component]:
    if supplied:
        return vmm.add(supplied, stage / "firecracker")
    return vmm.add(download(progress), stage / "firecracker", RELEASE.removeprefix("v"))


def _add_debian(stage: Path, runtime: str, progress: Progress) -> list[str]:
    """Adds the packages, and returns the command that runs their Python."""
    folder = cache_folder().absolute() / "bundle-apt"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        archive = debs.Archive(folder, progress)
        archive.write_repository(runtime, stage / "debs")
        return archive.python()


def _add_installer(stage: Path, source: Path, python: Sequence[str], progress: Progress) -> list[Component]:
    shutil.copytree(source / "ansible", stage / "ansible", ignore=shutil.ignore_patterns("release", ".*"))
    (stage / "ansible" / "install.sh").rename(stage / "install.sh")
    needed = wheels.download(source / "ansible" / "requirements.lock", progress)
    _compress([wheels.environment(needed, python, progress)], stage / "ansible.tar.gz")
    return [inventory.of_wheel(wheel, "ansible.tar.gz") for wheel in needed]


def _add_release(stage: Path, source: Path, work: Path, python: Sequence[str], progress: Progress) -> list[Component]:
    needed = wheels.download(source / "requirements.lock", progress)
    dependencies = wheels.environment(needed, python, progress)
    progress("Python: building Fumehood")
    own = wheels.build_own(source.absolute(), stage / "wheels")
    wheels.unpack([own], work / "own", python)
    _compress([dependencies, work / "own", source / "ansible" / "release"], stage / "release.tar.gz")
    for wheel in needed:
        shutil.copyfile(wheel, stage / "wheels" / wheel.name)
    return [inventory.of_wheel(wheel, "wheels/") for wheel in [own, *needed]]


def _add_guest(stage: Path, progress: Progress) -> list[Component]:
    drives, interpreter = images.build_guest(progress).export(stage / "guest").packages(), build_interpreter(progress)
    shutil.copytree(interpreter.folder, stage / "guest" / INTERPRETER)
    drives[INTERPRETER] = interpreter.packages()
    shutil.copytree(terminal.fetch(progress), stage / "guest" / terminal.NAME)
    version, notice = terminal.version(), "See guest/terminal/usr/share/doc/node-xterm/copyright."
    return [
        *(part for name, packages in drives.items() for part in inventory.of_debian(packages, f"guest/{name}")),
        Component(f"guest/{terminal.NAME}", "xterm", version, f"pkg:npm/xterm@{version}", licence="MIT", notice=notice),
    ]


def _describe(stage: Path, runtime: str, components: list[Component]) -> str:
    """Writes what the bundle says about itself, and returns Fumehood's version."""
    version = next(component.version for component in components if component.name == "fumehood")
    built = datetime.now(UTC)
    (stage / "sbom.cdx.json").write_text(inventory.sbom(components, version, built))
    (stage / "NOTICES.txt").write_text(inventory.notices(components))
    # Two builds of one version differ when Debian or Firecracker does, so each is a release of its own.
    release = f"{version}-{fingerprint(*manifest.sums(stage).values())[:8]}"
    facts = {"VERSION": version, "RELEASE": release, "BUILT": f"{built:%Y%m%d%H%M%S}", "RUNTIME": runtime}
    (stage / "release.env").write_text("".join(f"{name}={value}\n" for name, value in facts.items()))
    return version


def _compress(folders: Sequence[Path], target: Path) -> None:
    """Lays the folders over one another, in the format that every Debian system can unpack."""
    with tarfile.open(target, "w:gz", compresslevel=3) as archive:
        for folder in folders:
            archive.add(folder, ".", filter=_as_root)


def _as_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Whoever built it and with whatever umask, root owns it and everybody reads it."""
    member.uid = member.gid = 0
    member.uname = member.gname = "root"
    member.mode = 0o755 if member.isdir() or member.mode & 0o100 else 0o644
    member.mtime = int(member.mtime)  # What a .pyc file is checked against.
    return member
