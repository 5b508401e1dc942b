"""Turns a container image's archive, or the tar of a sandbox's root, into a squashfs file.

Both come from strangers, so a process of its own reads them (`oci_converter`), and this one only watches it.
"""

import json
import os
import pwd
import select
import signal
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from appliance.errors import Invalid, TooLarge, Unavailable
from appliance.logs import printable
from appliance.machines.programs import find_program, run_program

SECONDS = 3600
SCRATCH_PREFIX = "image-"
_LONGEST_ANSWER = 4 << 20
_PROBLEMS = {kind.code: kind for kind in (Invalid, TooLarge)}

# Called with the present step when that changes, and about once a second. It may raise to give up.
Watch = Callable[[str], None]


@dataclass(frozen=True)
class Converted:
    path: Path
    name: str  # What the archive calls the image, if anything.
    settings: dict[str, Any]  # `env`, `user` and `workdir`.


@contextmanager
def from_archive(archive: Path, within: Path, limit: int, watch: Watch, tag: str = "") -> Iterator[Converted]:
    """The file lasts until the block ends, and nothing else is left in `within`. `limit` is on the unpacked bytes."""
    with archive.open("rb") as file, _scratch(within) as folder:
        yield _convert(file, folder, watch, is_image=True, limit=limit, tag=tag)


@contextmanager
def from_stream(
    tar: Iterable[bytes], within: Path, limit: int, watch: Watch, is_image: bool = True
) -> Iterator[Converted]:
    """Like `from_archive`, for an archive that arrives in pieces."""
    with tempfile.TemporaryFile(dir=within) as file, _scratch(within) as folder:
        file.writelines(tar)
        file.seek(0)
        yield _convert(file, folder, watch, is_image=is_image, limit=limit, tag="")


from_root = partial(from_stream, is_image=False)


def remove_leftovers(within: Path) -> None:
    """Remove what a killed process left. No conversion may be under way."""
    for folder in within.glob(f"{SCRATCH_PREFIX}*"):
        _remove(folder)


@contextmanager
def _scratch(within: Path) -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=within))
    try:
        folder.chmod(0o700)  # Without the setgid bit, which a hardened unit may inherit but not set.
        yield folder
    finally:
        _remove(folder)


def _remove(folder: Path) -> None:
    run_program("rm", "-rf", "--one-file-system", "--", folder)  # A tree can be deeper than Python may recurse.


def _convert(file: IO[bytes], folder: Path, watch: Watch, **request: Any) -> Converted:
    request.update(umoci=find_program("umoci", "umoci"), sqfstar=find_program("sqfstar", "squashfs-tools"))
    if os.geteuid() == 0:
        nobody = pwd.getpwnam("nobody")
        os.chown(folder, nobody.pw_uid, nobody.pw_gid)
        request.update(uid=nobody.pw_uid, gid=nobody.pw_gid)
    command = [
        sys.executable,
        "-P",
        "-m",
        f"{__name__}_converter",
        json.dumps({**request, "descriptor": file.fileno()}),
    ]
    with subprocess.Popen(
        command,
        cwd=folder,
        env={"LC_ALL": "C.UTF-8", "PYTHONPATH": str(Path(__file__).parents[2])},
        stdin=subprocess.PIPE,  # It ends itself when this closes.
        stdout=subprocess.PIPE,
        pass_fds=[file.fileno()],
        start_new_session=True,
    ) as converter:
        try:
            assert converter.stdout
            answer = _follow(converter.stdout.fileno(), watch)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(converter.pid, signal.SIGKILL)
    if "error" in answer:
        raise _PROBLEMS.get(answer["code"], Unavailable)(printable(answer["error"]))
    path = folder / "image.squashfs"
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode) or status.st_nlink != 1:
        raise Invalid("the archive led to something else than an image")
    return Converted(path, printable(str(answer["name"]))[:150], answer["settings"])


def _follow(pipe: int, watch: Watch) -> dict[str, Any]:
    deadline, step, pending = time.monotonic() + SECONDS, "reading", b""
    while time.monotonic() < deadline:
        watch(step)
        if b"\n" not in pending and select.select([pipe], [], [], 1)[0]:
            data = os.read(pipe, 1 << 16)
            if not data or len(pending) > _LONGEST_ANSWER:
                raise Unavailable("the process that unpacks images ended without an answer; the worker's log says why")
            pending += data
        if b"\n" in pending:
            line, pending = pending.split(b"\n", 1)
            if "progress" not in (answer := json.loads(line)):
                return answer
            step = answer["progress"]
    raise TooLarge(f"the image was not unpacked within the limit of {SECONDS // 60} minutes")
