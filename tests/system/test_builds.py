"""Images from a Dockerfile, from the SDK's `Template.build`, and from a registry."""

import gzip
import shutil
from pathlib import Path

import e2b
import pytest

from appliance.errors import Forbidden
from tests.images.archives import config_of, entry, symlink, tar
from tests.system import sdk
from tests.upstreams import Authority, registry

pytestmark = pytest.mark.slow

DOCKERFILE = """\ufeff# As an editor on Windows saves it.
ARG FROM=small
from $FROM
ARG WHO=nobody
ENV GREETING="hello $WHO" PATH=/opt/bin:$PATH
WORKDIR /srv/app
COPY --chown=1234 . .
COPY --chmod=755 greet /opt/bin/
RUN echo $GREETING > built \\
    && id -u >> built
USER 1234
""".replace("\n", "\r\n")


@pytest.fixture(scope="module")
def small(appliance):
    """The image `small`, pulled from a registry. Building on it is quick, since it has little to save."""
    ca, busybox = Authority("Builds CA"), Path(shutil.which("busybox")).read_bytes()
    links = [symlink(f"bin/{name}", "busybox") for name in ("sh", "cat", "id", "ls", "stat", "wget", "sleep", "yes")]
    layer = tar(
        entry("bin/busybox", busybox, mode=0o755),
        entry("bin/bash", b'#!/bin/sh\nshift\nexec /bin/sh "$@"\n', mode=0o755),
        entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\n"),
        *links,
    )
    with registry.Registry(ca, "registry.builds.example") as server:
        server.push_image("team/small", "1", config_of([layer]), [gzip.compress(layer)])
        site = {"hosts": server.hosts, "trusted_cas": {"builds": ca.pem}, "secrets": {"builds": server.secret}}
        appliance.apply(site | {"profiles": {"builds": {"allow": [f"GET,HEAD {server.url}/v2/team/"]}}})
        appliance.set_secret("builds", registry.PASSWORD)
        pull = ("image", "import", "small", f"docker://{server.name}:{server.port}/team/small:1", "--profile", "builds")
        without_login, with_login = appliance.cli(*pull), appliance.cli(*pull, "--secret", "builds")
        assert with_login.returncode == 0, with_login
        yield without_login
    for name in ("small", "built", "templated"):
        appliance.cli("image", "remove", name)


def test_a_pull_needs_its_secret_and_is_recorded(appliance, small):
    assert small.returncode == 1 and b"Fumehood denied" in small.stderr
    assert appliance.admin.get("images/small/")["origin"].endswith("/team/small:1")
    assert any(
        "/blobs/sha256:" in event["path"] for event in appliance.admin.events(secret="builds", verdict="allowed")
    )


def test_a_dockerfile_is_built_in_a_recorded_sandbox(appliance, small, tmp_path):
    files = {
        "Dockerfile": DOCKERFILE,
        ".dockerignore": "*.key\r\n./Dockerfile\n.*\n",
        "greet": "#!/bin/sh\necho $GREETING\n",
    }
    (tmp_path / "sub").mkdir()
    for name, text in (files | {"a.key": "", "sub/b.key": ""}).items():
        (tmp_path / name).write_bytes(text.encode())

    done = appliance.cli("image", "build", "built", "--context", tmp_path, "--build-arg", "WHO=you")

    assert done.returncode == 0 and b"[6/7] RUN echo" in done.stderr, done
    result = appliance.admin.run(
        ["sh", "-c", "greet; cat built; id -u; pwd; stat -c %u greet; ls -A . sub"], image="built"
    )
    assert result.stdout.split("\n") == [
        "hello you",
        "hello you",
        "0",
        "1234",
        "/srv/app",
        "1234",
        ".:",
        "built",
        "greet",
        "sub",
        "",
        "sub:",
        "b.key",
        "",
    ]
    [job] = [one for one in appliance.admin.pages("image-jobs/") if one["name"] == "built"]
    assert appliance.admin.events(sandbox=job["sandbox"], kind="command.started")
    assert appliance.admin.get(f"sandboxes/{job['sandbox']}/")["state"] == "destroyed"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("FROM small\nADD a b\nCMD sh", "line 2: dockerfile: ADD is not supported"),
        ("FROM small\nRUN --mount=type=cache,target=/a true", "RUN --mount is not supported"),
        pytest.param("FROM small\nRUN " + "[" * 200_000, "nested too deeply", id="nested"),
        ("FROM small\nFROM small", "a second FROM"),
        ("FROM ubuntu:24.04", "a build pulls nothing"),
        ("FROM small\nCOPY ../outside /", "outside the context"),
        ("FROM small\nCOPY missing /", "missing"),
        ("FROM small\n\nRUN exit 3", "line 3: the command ended with 3"),
        ("FROM small\nRUN wget -qO- http://elsewhere.example", "403"),
        ("FROM small\nUSER ghost", "no command could run"),
    ],
)
def test_a_build_that_cannot_work_says_why_and_makes_no_image(appliance, small, tmp_path, text, said):
    (tmp_path / "Dockerfile").write_text(text)

    done = appliance.cli("image", "build", "broken", "--file", tmp_path / "Dockerfile")

    assert done.returncode == 1 and said in done.stderr.decode(), done
    assert "broken" not in [image["name"] for image in appliance.admin.pages("images/")]


def test_a_build_is_bounded_by_the_role(appliance, small):
    builder = appliance.agent(
        "builder", permissions=["images.manage", "sandboxes.create"], profiles=[], images=["base", "new"]
    )
    for request, said in (
        ({"dockerfile": "FROM small"}, "small"),
        ({"dockerfile": "FROM base", "profile": "builds"}, "builds"),
    ):
        with pytest.raises(Forbidden, match=said):
            builder.post("image-builds/", {"name": "new", **request})


def test_the_sdk_builds_a_template(appliance, small, tmp_path):
    (tmp_path / "data.txt").write_text("copied")
    template = e2b.Template(file_context_path=tmp_path).from_template("small").copy("data.txt", "/home/user/")
    template, log = template.set_envs({"NAME": "value"}).run_cmd("echo $NAME > made; echo building"), []
    with sdk.as_agent(appliance.agent("templating", permissions=["images.manage", "sandboxes.create"])):
        assert not e2b.Template.exists("templated")
        e2b.Template.build(template, "templated", cpu_count=1, memory_mb=256, on_build_logs=log.append)

        assert e2b.Template.exists("templated") and "building" in [one.message for one in log]
        with e2b.Sandbox.create("templated") as sandbox:
            assert sandbox.commands.run("cat data.txt made").stdout == "copiedvalue\n"
            assert sandbox.get_info().memory_mb == 256
        with pytest.raises(e2b.BuildException, match="step 1: the command ended with 1"):
            e2b.Template.build(e2b.Template().from_image("small").run_cmd("exit 1"), "broken", cpu_count=1)
        with pytest.raises(e2b.BuildException, match=r"does not support set_start_cmd; .* create_snapshot"):
            e2b.Template.build(e2b.Template().from_base_image().set_start_cmd("serve", "true"), "broken", cpu_count=1)
