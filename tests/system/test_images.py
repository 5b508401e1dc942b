"""Imported and built images, by way of the command line."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from appliance.errors import Forbidden
from tests.images.archives import config_of, entry, folder, hardlink, oci_archive, saved, symlink, tar
from tests.machines.launchers import eventually

pytestmark = pytest.mark.slow
PROGRAM = '#include <stdio.h>\nint main(void) { return puts("hello from musl") < 0; }'
SETTINGS = {"Env": ["PATH=/opt/bin:/bin", "GREETING=hi there"], "User": "app", "WorkingDir": "/srv"}


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    """A shell, a program that is linked against musl, and neither Python nor glibc."""
    program = tmp_path_factory.mktemp("musl") / "hello"
    subprocess.run(["musl-gcc", "-x", "c", "-o", program, "-"], input=PROGRAM.encode(), check=True)
    loader = f"lib/ld-musl-{platform.machine()}.so.1"
    lower = tar(
        entry("bin/busybox", Path(shutil.which("busybox")).read_bytes(), mode=0o755),
        *(symlink(f"bin/{name}", "busybox") for name in ("sh", "cat", "id", "stat", "ls", "rm", "chown")),
        entry(loader, Path("/", loader).read_bytes(), mode=0o755),
        entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1234:1234::/srv:/bin/sh\n"),
        folder("srv", uid=1234, gid=1234, mode=0o750),
        entry("srv/data", b"first\n", uid=1234, gid=55, mode=0o600),
        hardlink("srv/same", "srv/data"),
        entry("srv/gone"),
    )
    return [lower, tar(entry("srv/.wh.gone"), entry("opt/bin/hello", program.read_bytes(), mode=0o755))]


def fumehood(appliance, *arguments, code=0, **options):
    done = appliance.cli(*arguments, **options)
    assert done.returncode == code, done
    return (done.stderr if code else done.stdout).decode()


def leftovers(appliance):
    return list(appliance.layout.uploads.glob("image-*"))


@pytest.mark.vm
def test_an_image_is_imported_run_replaced_built_on_and_removed(appliance, layers, tmp_path):
    admin = appliance.admin
    (tmp_path / "musl.tar").write_bytes(oci_archive((layers, config_of(layers, **SETTINGS))))
    first = fumehood(appliance, "image", "import", tmp_path / "musl.tar").split()[1]
    assert admin.get(f"images/{first}/")["name"] == "musl"
    assert "imported example/tool:1" in fumehood(appliance, "image", "list")
    with pytest.raises(Forbidden, match='image "musl" is outside role'):
        appliance.agent("only-base", images=["base"]).submit(["hello"], image="musl")

    sandbox = admin.sandbox(image="musl")
    script = 'hello; echo "$GREETING $PWD $(id -u)"; ls; stat -c "%u:%g %a %h" same; ! command -v python3'
    result = admin.execute(sandbox, ["sh", "-c", script])
    assert (result["exit_code"], result["stdout"]) == (
        0,
        "hello from musl\nhi there /srv 1234\ndata\nsame\n1234:55 600 2\n",
    )

    replacement = saved(*layers, tar(entry("srv/data", b"second\n", uid=1234)), **SETTINGS)
    second = fumehood(appliance, "image", "import", "musl", "-", input=replacement).split()[1]
    assert second != first
    assert admin.execute(sandbox, ["cat", "data"])["stdout"] == "first\n"
    assert first in appliance.launcher.images()
    assert f"in use by sandbox {sandbox}" in fumehood(appliance, "image", "remove", "musl", code=1)
    admin.delete(f"sandboxes/{sandbox}/")

    build = ("image", "build", "built", "--from", "musl", "--", "sh", "-c")
    assert "building" in fumehood(appliance, *build, "echo building; id -u > by; chown 7:8 by; rm same")
    result = admin.run(["sh", "-c", "hello; cat data by; ls; stat -c %u:%g by; id -u"], image="built")
    assert result.stdout == "hello from musl\nsecond\n0\nby\ndata\n7:8\n1234\n", result
    built = result.task["image_digest"]
    assert "nothing was saved" in fumehood(appliance, *build, "rm data; exit 3", code=3)
    assert admin.get("images/built/")["digest"] == built
    assert not [one for one in admin.pages("sandboxes/", state="running") if one["image"] == "musl"]

    for name in ("musl", "built"):
        fumehood(appliance, "image", "remove", name)
    eventually(lambda: not {first, second, built} & set(appliance.launcher.images()))
    changes = admin.events(subject="image:musl", kind="config.changed")
    assert [event["detail"]["action"] for event in changes] == ["created", "changed", "deleted"]
    assert not leftovers(appliance)


def test_a_refused_archive_says_why_and_leaves_nothing(appliance, layers):
    before = set(appliance.layout.uploads.iterdir())
    said = fumehood(appliance, "image", "import", "alien", "-", input=saved(*layers, architecture="s390x"), code=1)
    assert 'image "alien" was not made: the image is for linux/s390x' in said
    assert "alien" not in fumehood(appliance, "image", "list")
    eventually(lambda: set(appliance.layout.uploads.iterdir()) <= before)
    assert appliance.admin.events(subject="image:alien")[-1]["kind"] == "image.failed"
