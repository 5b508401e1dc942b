"""Carries local files to a task, and its artifacts back."""

import os
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

from appliance.cli.client import Client
from appliance.errors import Invalid, Problem


def upload(client: Client, paths: list[Path]) -> dict[str, str]:
    """Upload the paths, and return the `files` entry that puts each in the working directory (`.`: its content)."""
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


def download_artifacts(client: Client, task: dict[str, Any], folder: Path, say: Callable[[str], None]) -> int:
    """Save them below `folder`, and return how many were saved. The guest chose their names, so none is replaced."""
    route = f"tasks/{task['id']}/artifacts/"
    folder = folder.resolve()

    def save(artifact: dict[str, Any]) -> Path:
        target, mode = _place(folder, artifact), 0o777 if artifact.get("executable") else 0o666
        with (
            client.stream("GET", route + quote(artifact["path"], safe="")) as response,
            open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file,
        ):
            file.writelines(response.iter_bytes())
        return target

    artifacts = list(client.pages(route))
    files = {save(artifact) for artifact in artifacts if "link_target" not in artifact}
    # Links come after all files and folders, so that nothing is written through one.
    links = [(artifact, _place(folder, artifact)) for artifact in artifacts if "link_target" in artifact]
    made = {place for artifact, place in links if _link(folder, place, artifact["link_target"])}
    for artifact, place in links:
        end = Path(os.path.realpath(place))
        if place in made and end.is_relative_to(folder) and (end in files or not artifact["has_content"]):
            continue
        if place in made:
            made.remove(place)
            place.unlink()
        link = f"{artifact['path']} is a link to {artifact['link_target']}"
        if artifact["has_content"]:
            files.add(save(artifact))
            say(f"{link}, which is not among the artifacts, so it was saved as a copy")
        else:
            say(f"{link}, and was left out: that is outside the artifacts, or its name is taken")
    return len(files) + len(made)


def _place(folder: Path, artifact: dict[str, Any]) -> Path:
    """Return where an artifact goes, in a real folder that exists."""
    name = PurePosixPath(artifact["path"])
    parent = Path(os.path.realpath(folder / name.parent))
    if name.is_absolute() or name.name in ("", "..") or not parent.is_relative_to(folder):
        raise Problem(f"the artifact {str(name)!r} would land outside {folder}")
    parent.mkdir(parents=True, exist_ok=True)
    return parent / name.name


def _link(folder: Path, place: Path, text: str) -> bool:
    """Make the link if it stays inside `folder`. A `..` after a name is refused: that name may be another link."""
    parts = PurePosixPath(text).parts
    ups = parts.count("..")
    if text.startswith("/") or ".." in parts[ups:] or ups > len(place.parent.relative_to(folder).parts):
        return False
    if os.path.lexists(place):
        return False
    place.symlink_to(text)
    return True
