"""Carries local files to a task, and its artifacts back."""

import os
import tarfile
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

from appliance.cli.client import Client
from appliance.errors import Invalid, Problem


def upload(client: Client, paths: list[Path]) -> dict[str, str]:
    """The entry of `files` that puts each path into the working directory under its own name; `.` puts its content."""
    with tempfile.TemporaryFile() as packed:
        with tarfile.open(fileobj=packed, mode="w") as archive:
            for path in paths:
                if not path.exists():
                    raise Invalid(f"--copy {path}: there is no such file or folder")
                name = "." if path.name in ("", "..") else path.name
                archive.add(path.resolve(), name, filter=_without_devices)
        packed.seek(0)
        answer = client.call("POST", "uploads/", content=packed, params={"tar": "true"})
    return {"path": ".", "upload": answer["id"]}


def _without_devices(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if member.isdev() else member


def download_artifacts(client: Client, task: dict[str, Any], folder: Path) -> int:
    """Save them below `folder`, and return how many there were. The guest chose their names, so none is replaced."""
    route = f"tasks/{task['id']}/artifacts/"
    artifacts = list(client.pages(route))
    for artifact in artifacts:
        name = PurePosixPath(artifact["path"])
        target = folder / name
        if name.is_absolute() or not target.resolve().is_relative_to(folder.resolve()):
            raise Problem(f"the artifact {str(name)!r} would land outside {folder}")
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            client.stream("GET", route + quote(artifact["path"], safe="")) as response,
            open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666), "wb") as file,
        ):
            file.writelines(response.iter_bytes())
    return len(artifacts)
