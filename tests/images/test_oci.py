"""Archives become squashfs files with the right tree, as umoci and sqfstar make them; bad ones leave nothing."""

import gzip
import json
import lzma
import os
import subprocess
import tarfile
from pathlib import Path

import pytest
import zstandard

from appliance.errors import Invalid, TooLarge, Unavailable
from appliance.images import oci
from tests.images.archives import (
    config_of,
    docker_archive,
    entry,
    folder,
    hardlink,
    oci_archive,
    saved,
    symlink,
    tar,
)

LONG = "deep/" * 40 + "é" * 60
NET_RAW = "\x01\x00\x00\x02\x00\x20" + "\x00" * 14
LOWER = tar(
    folder("."),
    folder("usr"),
    folder("usr/bin"),
    symlink("bin", "usr/bin"),
    entry("usr/bin/su", b"su", mode=0o4755),
    folder("tmp", mode=0o1777),
    folder("home/app", uid=1234, gid=3_000_000_000, mode=0o500),
    entry("home/app/secret", b"secret", uid=1234, gid=99, mode=0),
    hardlink("home/app/same", "home/app/secret"),
    symlink("home/app/link", "/" + LONG, uid=1234, gid=99),
    entry(LONG, b"long"),
    entry("gone", b"x"),
    folder("gone-folder", uid=5),
    entry("gone-folder/file"),
    folder("opaque", uid=7),
    entry("opaque/old"),
    entry("changed", b"old"),
    hardlink("unchanged", "changed"),
    folder("retyped"),
    entry("hidden"),
)
UPPER = tar(
    entry(".wh.gone"),
    entry(".wh.gone-folder"),
    entry("opaque/-new"),
    entry("opaque/.wh..wh..opq"),
    entry("changed", b"newer", uid=8),
    entry("retyped", b"file"),
    entry("bin/ping", b"ping", mode=0o755, pax_headers={"SCHILY.xattr.security.capability": NET_RAW}),
    hardlink("usr/bin/su2", "usr/bin/su"),
    entry("home/app/more/file"),
    entry("hidden", type=tarfile.CHRTYPE, devmajor=1, devminor=3),
    entry("pipe", type=tarfile.FIFOTYPE, mode=0o600),
    entry("latin-\udce9"),
)
SMALL = tar(entry("hello", b"hello, world"))


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "scratch").mkdir(mode=0o700)
    yield tmp_path / "scratch"
    assert not list((tmp_path / "scratch").iterdir())


@pytest.fixture
def convert(tmp_path, scratch):
    def convert(archive, limit=1 << 20, watch=lambda step: None, tag=""):
        (tmp_path / "archive").write_bytes(archive)
        with oci.from_archive(tmp_path / "archive", scratch, limit, watch, tag) as converted:
            return oci.Converted(converted.path.rename(tmp_path / "image"), converted.name, converted.settings)

    return convert


def listing(image):
    """Each path, with its mode, owner and size."""
    printed = subprocess.check_output(["unsquashfs", "-lln", "-d", "", image], errors="surrogateescape")
    lines = [line.split(maxsplit=5) for line in printed.splitlines()]
    return {line[5][1:]: (line[0], line[1], None if line[0][0] == "d" else int(line[2])) for line in lines if line[5:]}


def test_whiteouts_links_and_owners_come_out_right(convert, tmp_path):
    image = convert(saved(LOWER, UPPER)).path
    found = listing(image)
    assert {path: facts for path, facts in found.items() if not path.startswith("deep")} == {
        "bin -> usr/bin": ("lrwxrwxrwx", "0/0", 7),
        "usr": ("drwxr-xr-x", "0/0", None),
        "usr/bin": ("drwxr-xr-x", "0/0", None),
        "usr/bin/su": ("-rwsr-xr-x", "0/0", 2),
        "usr/bin/su2": ("-rwsr-xr-x", "0/0", 2),
        "usr/bin/ping": ("-rwxr-xr-x", "0/0", 4),
        "tmp": ("drwxrwxrwt", "0/0", None),
        "home": ("drwxr-xr-x", "0/0", None),
        "home/app": ("dr-x------", "1234/3000000000", None),
        "home/app/secret": ("----------", "1234/99", 6),
        "home/app/same": ("----------", "1234/99", 6),
        f"home/app/link -> /{LONG}": ("lrwxrwxrwx", "1234/99", len(LONG.encode()) + 1),
        "home/app/more": ("drwxr-xr-x", "0/0", None),
        "home/app/more/file": ("-rw-r--r--", "0/0", 0),
        "opaque": ("drwxr-xr-x", "7/0", None),
        "opaque/-new": ("-rw-r--r--", "0/0", 0),
        "changed": ("-rw-r--r--", "8/0", 5),
        "unchanged": ("-rw-r--r--", "0/0", 3),
        "retyped": ("-rw-r--r--", "0/0", 4),
        "pipe": ("prw-------", "0/0", 0),
        "latin-\udce9": ("-rw-r--r--", "0/0", 0),
    }
    assert found[LONG] == ("-rw-r--r--", "0/0", 4)
    subprocess.run(
        ["unsquashfs", "-q", "-no-xattrs", "-d", tmp_path / "out", image, "usr/bin/su", "usr/bin/su2"], check=True
    )
    first, second = (tmp_path / "out/usr/bin" / name for name in ("su", "su2"))
    assert first.samefile(second)
    assert (first.read_bytes(), first.stat().st_mtime) == (b"su", 1_700_000_000)


def test_the_settings_are_kept(convert):
    converted = convert(saved(SMALL, Env=["PATH=/opt/bin", "A=b=c", "BARE"], User="app:staff", WorkingDir="srv"))
    assert converted.name == "example/tool:1"
    assert converted.settings == {"env": {"PATH": "/opt/bin", "A": "b=c"}, "user": "app:staff", "workdir": "/srv"}


def test_every_form_of_one_image_gives_the_same_file(convert, tmp_path):
    layers = [LOWER, UPPER]
    other = ([SMALL], config_of([SMALL], "s390x"))
    multiple = oci_archive(other, (layers, config_of(layers)))
    (tmp_path / "source").write_bytes(multiple)
    forms = [multiple, gzip.compress(saved(*layers)), zstandard.compress(multiple), lzma.compress(saved(*layers))]
    for options, kind in (([], "docker-archive"), (["--dest-compress", "--dest-compress-format=zstd"], "oci-archive")):
        copy = ["skopeo", "--insecure-policy", "copy", "-q", *options, f"oci-archive:{tmp_path}/source"]
        subprocess.run([*copy, f"{kind}:{tmp_path}/{kind}"], check=True)
        forms.append((tmp_path / kind).read_bytes())
    expected = convert(saved(*layers)).path.read_bytes()
    assert [convert(form).path.read_bytes() == expected for form in forms] == [True] * 6


def test_of_several_images_one_must_be_chosen(convert):
    two = docker_archive(("a:1", [SMALL], config_of([SMALL])), ("corp.example/b:latest", [LOWER], config_of([LOWER])))
    with pytest.raises(Invalid, match=r"2 images \(a:1, corp.example/b:latest\); choose one"):
        convert(two)
    assert "usr" in listing(convert(two, tag="b").path)


def test_links_cannot_lead_a_layer_onto_the_host(convert, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir(mode=0o777)
    (outside / "kept").write_text("the host's")
    layers = (
        tar(symlink("absolute", str(outside)), symlink("relative", "../../../outside"), symlink("up", "..")),
        tar(entry("absolute/a"), entry("relative/b"), entry("absolute/.wh.kept"), entry("up/image.squashfs")),
    )
    found = listing(convert(saved(*layers)).path)
    assert {f"{outside}/a"[1:], "outside/b", "image.squashfs"} <= found.keys()
    assert [path.name for path in outside.iterdir()] == ["kept"]


def test_nothing_on_the_host_is_roots_or_setuid(scratch, tmp_path):
    (tmp_path / "archive").write_bytes(saved(LOWER, UPPER))
    with oci.from_archive(tmp_path / "archive", scratch, 1 << 20, lambda step: None):
        made = [path.lstat() for path in scratch.rglob("*") if not path.is_symlink()]
    assert len(made) > 20
    assert not any(status.st_uid == 0 or status.st_mode & 0o6077 for status in made)


def sparse(size):
    """A layer of a few blocks that holds one large file of holes."""
    fields = {"size": str(size), "numblocks": "1", "map": "0,0"}
    return tar(entry("holes", pax_headers={f"GNU.sparse.{name}": value for name, value in fields.items()}))


REFUSED = {
    "empty": (b"", "not an image archive"),
    "text": (b"FROM debian\n" * 100, "not an image archive"),
    "a root, not an image": (LOWER, "not an image archive"),
    "cut short": (saved(LOWER)[:5000], "damaged"),
    "cut short and compressed": (gzip.compress(saved(LOWER))[:-20], "damaged"),
    "a changed layer": (saved(SMALL).replace(b"hello, world", b"hello, there"), "layer 1 does not match its digest"),
    "a changed config": (saved(SMALL, User="app").replace(b'"app"', b'"adm"'), "does not match its digest"),
    "a damaged header": (saved(LOWER.replace(b"usr/bin/su", b"usr/bin/sx")), "damaged"),
    "a missing layer": (saved(SMALL).replace(b'layer.tar"', b'other.tar"'), "lacks"),
    "nonsense": (tar(entry("manifest.json", json.dumps([{"Config": 3}]).encode())), "does not describe an image"),
    "another architecture": (saved(SMALL, architecture="s390x"), "is for linux/s390x, and this host runs linux/"),
    "dot segments": (saved(tar(entry("../escaped"))), "leads outside"),
    "a link to nothing": (saved(tar(hardlink("link", "/etc/hostname"))), "do not fit together"),
    "no files": (saved(tar()), "no files"),
    "a NUL": (saved(SMALL, Env=["A=\0"]), "NUL"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_archive_is_refused_with_its_cause(convert, case):
    archive, cause = REFUSED[case]
    with pytest.raises(Invalid, match=cause):
        convert(archive)


@pytest.mark.parametrize(
    "layers", [[tar(entry(name, bytes(600_000))) for name in "ab"], [sparse(1 << 40)]], ids=["sum", "holes"]
)
def test_what_unpacks_past_the_limit_is_refused(convert, layers):
    with pytest.raises(TooLarge, match="limit of 1 MiB"):
        convert(oci_archive((layers, config_of(layers))))


def test_giving_up_ends_the_converter(convert, scratch):
    def watch(step):
        if step != "reading":
            raise Unavailable("the disk is full")

    with pytest.raises(Unavailable, match="disk is full"):
        convert(saved(LOWER), watch=watch)
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    assert not [pid for pid in children if b"oci_converter" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def test_a_sandboxes_root_takes_the_same_way(scratch):
    with oci.from_root([LOWER[:700], LOWER[700:]], scratch, 1 << 20, lambda step: None) as converted:
        assert listing(converted.path)["usr/bin/su"] == ("-rwsr-xr-x", "0/0", 2)
