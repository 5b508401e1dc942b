"""Packs the files that a Dockerfile's COPY instructions may read."""

import tarfile
import tempfile
from pathlib import Path, PurePosixPath

from pathspec import GitIgnoreSpec

from appliance.cli.client import Client
from appliance.errors import Invalid


def upload(client: Client, folder: Path) -> str:
    """Upload the folder without what its .dockerignore names, and return the upload's id."""
    if not folder.is_dir():
        raise Invalid(f"the context {folder} is not a folder")
    ignored = _ignored(folder / ".dockerignore")
    has_exceptions = any(pattern.include is False for pattern in ignored.patterns)

    def add(path: Path) -> None:
        name, is_folder = PurePosixPath(path.relative_to(folder)), path.is_dir() and not path.is_symlink()
        left_out = ignored.match_file(name)
        if not left_out and (is_folder or path.is_symlink() or path.is_file()):
            archive.add(path, str(name), recursive=False)
        for inner in sorted(path.iterdir()) if is_folder and (has_exceptions or not left_out) else ():
            add(inner)

    with tempfile.TemporaryFile() as packed:
        with tarfile.open(fileobj=packed, mode="w") as archive:
            for path in sorted(folder.iterdir()):
                add(path)
        packed.seek(0)
        return str(client.call("POST", "uploads/", content=packed, params={"tar": "true"})["id"])


def _ignored(file: Path) -> GitIgnoreSpec:
    """Docker's patterns are git's, except that each starts at the context's root."""
    lines = [line.strip() for line in file.read_text("utf-8-sig", "replace").splitlines()] if file.is_file() else []
    patterns = [(line.startswith("!"), line.removeprefix("!").strip()) for line in lines if line and line[0] != "#"]
    return GitIgnoreSpec.from_lines(f"{'!' * keeps}{PurePosixPath('/', text)}" for keeps, text in patterns)
