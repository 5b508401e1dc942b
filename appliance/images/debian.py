"""Builds a Debian root file system from a recipe, as a squashfs file, with or without root."""

import email
import os
import platform
import pwd
import shutil
import subprocess
import tempfile
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import rootfs
from appliance.environment import host_settings
from appliance.errors import Unavailable
from appliance.images.cache import Progress, fingerprint
from appliance.machines.programs import find_program

SUITE = "trixie"
RECIPES = Path(rootfs.__file__).parent / "recipes"

# lz4 costs an emulated guest a fraction of what zstd or xz would, each time that it reads a block.
COMPRESSION = ("-comp", "lz4", "-Xhc")

# Licences stay. Manuals and translations are a fifth of the size and of no use to a program.
FILTERS = (
    "path-exclude=/usr/share/man/*",
    "path-include=/usr/share/man/man[1-9]",
    "path-exclude=/usr/share/info/*",
    "path-exclude=/usr/share/locale/*/*",
    "path-exclude=/usr/share/doc/*",
    "path-include=/usr/share/doc/*/copyright",
)


@dataclass(frozen=True)
class Recipe:
    name: str
    variant: str
    packages: tuple[str, ...]
    script: str

    @classmethod
    def named(cls, name: str, variant: str, over: tuple[str, ...] = ()) -> "Recipe":
        """Read a recipe, which adds to those that `over` names."""
        parts = (*over, name)
        lines = [line for part in parts for line in (RECIPES / f"{part}.packages").read_text().splitlines()]
        packages = tuple(line for line in lines if line and not line.startswith("#"))
        script = "".join((RECIPES / f"{part}.sh").read_text() for part in (*parts, "common"))
        return cls(name, variant, packages, script)

    @property
    def key(self) -> str:
        """Comments are left out, so that rewording one rebuilds nothing."""
        code = [line for line in self.script.splitlines() if line and not line.startswith("#")]
        return fingerprint(SUITE, platform.machine(), self.variant, *self.packages, *code, *COMPRESSION, *FILTERS)


def sources() -> list[str]:
    """apt lines for the guest's suite: from FUMEHOOD_DEBIAN_MIRROR, else from the mirrors that this host uses.

    With neither, the list is empty and mmdebstrap takes its own default.
    """
    main, security = host_settings.DEBIAN_MIRROR, host_settings.DEBIAN_SECURITY_MIRROR
    if not main:
        mirrors = _host_mirrors()
        main, security = mirrors.get("Debian", ""), security or mirrors.get("Debian-Security", "")
    if not main:
        return []
    return [f"deb {main} {SUITE} main", *([f"deb {security} {SUITE}-security main"] if security else [])]


def _host_mirrors() -> dict[str, str]:
    if not shutil.which("apt-get"):
        return {}
    command = ["apt-get", "indextargets", "--format", "$(LABEL)|$(REPO_URI)", "Created-By: Packages"]
    lines = subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()
    return {label: uri for label, _, uri in (line.partition("|") for line in reversed(lines))}


def bootstrap(recipe: Recipe, target: Path, progress: Progress) -> None:
    """Writes the recipe's root to `target`. Takes a minute or two, and needs a Debian mirror."""
    mmdebstrap = [
        find_program("mmdebstrap", "mmdebstrap"),
        f"--mode={_mode()}",
        f"--variant={recipe.variant}",
        "--format=tar",
        f"--include={','.join(recipe.packages)}",
        '--aptopt=Acquire::Retries "3"',
        "--dpkgopt=force-unsafe-io",  # The tree is packed and thrown away, so no file of it need be synced.
        *(f"--dpkgopt={line}" for line in FILTERS),
        # The script goes as text: the user namespace of an unprivileged build may not be able to read our files.
        f"--customize-hook=set -eu\n{recipe.script}",
        SUITE,
        "-",
        *sources(),
    ]
    owner = ("-root-mode", "755", "-root-uid", "0", "-root-gid", "0")
    sqfstar = [find_program("sqfstar", "squashfs-tools"), "-quiet", "-no-progress", *owner, *COMPRESSION, str(target)]
    # /tmp may be a small tmpfs, and a private TMPDIR is closed to the user namespace.
    variables = os.environ | {"TMPDIR": "/var/tmp", "LC_ALL": "C.UTF-8"}
    variables.pop("SOURCE_DATE_EPOCH", None)  # It would change the times that .pyc files are checked against.
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile() as packer_log,
        subprocess.Popen(
            mmdebstrap, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=variables, cwd="/", umask=0o022
        ) as builder,
        subprocess.Popen(sqfstar, stdin=builder.stdout, stdout=packer_log, stderr=packer_log) as packer,
    ):
        assert builder.stdout and builder.stderr
        builder.stdout.close()
        last: deque[str] = deque(maxlen=12)
        for raw in builder.stderr:
            line = raw.decode(errors="replace").strip()
            if line.startswith("I: ") and "hook" not in line and line.endswith("..."):
                progress(f"{recipe.name}: {line[3:-3]}")
            last.append(line[:300])
        if builder.wait() or packer.wait():
            packer.wait()
            packer_log.seek(0)
            said = [line for line in last if line.startswith(("E:", "Err"))] or list(last)
            said += packer_log.read().decode(errors="replace").strip().splitlines()[-1:]
            raise Unavailable(f"building {recipe.name} from Debian's packages failed: {'; '.join(said)}")


def _mode() -> str:
    if os.geteuid() == 0:
        return "root"
    find_program("newuidmap", "uidmap")
    user = pwd.getpwuid(os.geteuid()).pw_name
    ranges = Path("/etc/subuid").read_text().splitlines() if Path("/etc/subuid").exists() else []
    if not any(line.startswith((f"{user}:", f"{os.geteuid()}:")) for line in ranges):
        raise Unavailable(
            f"building images without root needs subordinate ids for {user}; add them with: "
            f"sudo usermod --add-subuids 200000-265535 --add-subgids 200000-265535 {user}"
        )
    return "unshare"


def packages(status: str) -> list[dict[str, str]]:
    """The name, version, architecture and source of each package in a dpkg status file."""
    stanzas = (email.message_from_string(stanza.strip()) for stanza in status.split("\n\n") if stanza.strip())
    return [
        {
            "name": stanza["Package"],
            "version": stanza["Version"],
            "architecture": stanza["Architecture"],
            "source": stanza.get("Source", stanza["Package"]).split()[0],
            # The field is `name (version)` where the source's version is not the package's.
            "source_version": stanza.get("Source", "").partition("(")[2].rstrip(")") or stanza["Version"],
        }
        for stanza in stanzas
    ]
