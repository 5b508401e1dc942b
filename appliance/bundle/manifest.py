"""Writes a bundle's SHA256SUMS, which sha256sum checks and ssh-keygen signs."""

import hashlib
from pathlib import Path

from appliance.machines.programs import find_program, run_program

NAME = "SHA256SUMS"
SIGNATURE_NAMESPACE = "fumehood-bundle"


def sha256(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def sums(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {name: sha256(path) for path in files if not (name := str(path.relative_to(folder))).startswith(NAME)}


def write(folder: Path) -> None:
    (folder / NAME).write_text("".join(f"{digest}  {name}\n" for name, digest in sums(folder).items()))


def sign(folder: Path, key: Path) -> None:
    keygen = find_program("ssh-keygen", "openssh-client")
    run_program(keygen, "-Y", "sign", "-n", SIGNATURE_NAMESPACE, "-f", key, folder / NAME)
