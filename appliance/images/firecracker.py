"""Fetches the makers' release of Firecracker, pinned by its hash. Only `fumehood bundle` and the tests call this."""

import hashlib
import io
import platform
import tarfile
from pathlib import Path

import httpx

from appliance.errors import Unavailable
from appliance.images.cache import Progress, cached, silent

RELEASE = "v1.17.0"
URL = "https://github.com/firecracker-microvm/firecracker/releases/download/{release}/firecracker-{release}-{arch}.tgz"
SHA256 = {
    "x86_64": "06094a1108ae9e82aa4c23a775aa92758f53f1175d422270d9d6162cb9ade558",
    "aarch64": "e351ebe4f7a16b5873bbd51005d2e6767103cff4d5ebc829df2d3f95a93e2256",
}
NOTICES = ("LICENSE", "NOTICE", "THIRD-PARTY")


def download(progress: Progress = silent, arch: str = platform.machine()) -> Path:
    """A cached folder with `firecracker`, `jailer` and their notices, fit for FUMEHOOD_FIRECRACKER."""
    if arch not in SHA256:
        raise Unavailable(f"Firecracker has no release for {arch}")
    url = URL.format(release=RELEASE, arch=arch)

    def build(folder: Path) -> None:
        progress(f"firecracker: downloading {RELEASE}")
        try:
            archive = httpx.get(url, follow_redirects=True, timeout=60).raise_for_status().content
        except httpx.HTTPError as error:
            raise Unavailable(
                f"cannot download {url} ({str(error).partition(chr(10))[0]}); "
                "put `firecracker` and `jailer` in a folder, and name it in FUMEHOOD_FIRECRACKER"
            ) from None
        unpack(archive, folder, arch)

    return cached("firecracker", f"{RELEASE}-{arch}", build, progress)


def unpack(archive: bytes, folder: Path, arch: str = platform.machine()) -> None:
    """Takes the two programs and the notices out of the release's archive, if it is the pinned one."""
    if (found := hashlib.sha256(archive).hexdigest()) != SHA256[arch]:
        raise Unavailable(f"this is not Firecracker {RELEASE} for {arch}: its SHA-256 is {found}, not {SHA256[arch]}")
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in tar:
            name = Path(member.name).name.removesuffix(f"-{RELEASE}-{arch}")
            if name in ("firecracker", "jailer", *NOTICES) and (content := tar.extractfile(member)):
                (folder / name).write_bytes(content.read())
                (folder / name).chmod(0o644 if name in NOTICES else 0o755)
