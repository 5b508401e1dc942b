"""Gets xterm.js, which the console's terminal uses, from Debian's package node-xterm."""

import json
from pathlib import Path

from appliance.environment import host_settings
from appliance.images import debian
from appliance.images.cache import Progress, cached, silent
from appliance.layout import cache_folder
from appliance.machines.programs import find_program, run_program

NAME = "terminal"
_RECIPE = debian.Recipe(NAME, "extract", ("node-xterm",), "")
_MODULES = "usr/share/nodejs"
# By the prefix under which the web process serves each.
_FOLDERS = {"xterm": "xterm/lib", "xterm-css": "xterm/css", "xterm-fit": "xterm-addon-fit/lib"}


def _place() -> Path:
    return (Path(host_settings.GUEST, NAME) if host_settings.GUEST else cache_folder() / NAME / _RECIPE.key).absolute()


def folders() -> dict[str, Path]:
    """Return the library's folders by their prefixes, or none if this host lacks it."""
    return {prefix: _place() / _MODULES / folder for prefix, folder in _FOLDERS.items()} if _place().is_dir() else {}


def fetch(progress: Progress = silent) -> Path:
    """Return the folder that has the library, its licence and its `package.json`."""

    def build(folder: Path) -> None:
        debian.bootstrap(_RECIPE, packed := folder / "root.squashfs", progress)
        wanted = ["usr/share/doc/node-xterm/copyright", *(f"{_MODULES}/{one}" for one in _FOLDERS.values())]
        options = ("-quiet", "-no-progress", "-no-xattrs", "-force", "-follow-symlinks", "-dest", folder)
        run_program(
            find_program("unsquashfs", "squashfs-tools"), *options, packed, *wanted, f"{_MODULES}/xterm/package.json"
        )
        packed.unlink()

    return _place() if host_settings.GUEST else cached(NAME, _RECIPE.key, build, progress)


def version() -> str:
    return str(json.loads((_place() / _MODULES / "xterm/package.json").read_text())["version"])
