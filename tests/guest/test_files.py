import gzip
import hashlib
import io
import os
import tarfile
import tracemalloc

import pytest

from appliance.errors import Conflict, Invalid, NotFound, TooLarge
from appliance.machines.guest import Change, DiskFull
from tests.guest.hosted import DISK_MIB
from tests.guest.shell import sh

MIB = 1 << 20


def read(guest, path):
    return b"".join(guest.get(path, 64 * MIB))


def tar(members, mode="w"):
    """`members` maps names to content, or to (type, link target)."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.mode = 0o4755
            if isinstance(content, tuple):
                (member.type, member.linkname), content = content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@pytest.mark.parametrize("size", [0, 1, MIB, 2 * MIB + 1])
def test_a_file_goes_in_and_out_new_or_over_another(guest, size):
    for content in (os.urandom(size + 5), os.urandom(size)):
        entry = guest.put(f"deep/er/{size}", content)
        assert read(guest, f"~/deep/er/{size}") == content
    assert (entry.path, entry.kind, entry.size, entry.owner) == (f"/home/user/deep/er/{size}", "file", size, "user")
    assert guest.stat("deep").owner == "user"


def test_a_large_file_takes_constant_memory_at_both_ends(hosted, guest):
    before = hosted.peak_memory()
    piece = os.urandom(MIB)
    sent, received = hashlib.sha256(piece * 36), hashlib.sha256()
    tracemalloc.start()
    try:
        guest.put("large", (piece for _ in range(36)))
        for part in guest.get("large", 36 * MIB):
            received.update(part)
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()
        guest.remove("large")
    assert received.digest() == sent.digest()
    assert hosted.peak_memory() < before + 16 * MIB


def test_a_failed_upload_leaves_the_old_file(guest):
    def broken():
        yield bytes(3 * MIB)
        raise ConnectionResetError("the caller went away")

    guest.put("kept/file", b"old", mode=0o600)
    with pytest.raises(DiskFull):
        guest.put("kept/file", (bytes(MIB) for _ in range(DISK_MIB * 100)))
    assert [entry.name for entry in guest.listdir("kept")] == ["file"]
    with pytest.raises(ConnectionResetError):
        guest.put("kept/file", broken())
    assert read(guest, "kept/file") == b"old"
    assert guest.put("kept/file", bytes(3 * MIB)).mode == 0o600


def test_links_resolve_inside_the_image(hosted, guest):
    sh(guest, f"ln -s /etc/passwd inside; ln -s {hosted.folder}/spool/output outside")
    assert b"/home/user" in read(guest, "inside")
    assert guest.stat("inside").link_target == "/etc/passwd"
    for path in ("outside", f"../../../..{hosted.folder}/spool/output"):
        with pytest.raises(NotFound):
            read(guest, path)


def test_what_is_not_a_regular_file_is_refused_without_waiting(guest):
    sh(guest, "mkfifo pipe")
    for path in ("pipe", "/dev/zero", "/etc"):
        with pytest.raises(Invalid, match=r"folder|regular file"):
            read(guest, path)
        with pytest.raises(Invalid):
            guest.put(path, b"x")


@pytest.mark.parametrize("path", ["", "a\0b", "\udc80", "x" * 300, "/etc/passwd/below"])
def test_impossible_paths_are_invalid(guest, path):
    with pytest.raises(Invalid):
        guest.put(path, b"")


def test_the_limit_holds_also_for_a_file_that_hides_its_size(guest):
    for path in ("/bin/busybox", "/proc/meminfo"):
        with pytest.raises(TooLarge, match="limit of 10 bytes"):
            list(guest.get(path, 10))


def test_make_list_move_and_remove(guest):
    guest.mkdir("tree/a")
    guest.put("tree/a/file", b"x")
    with pytest.raises(Conflict):
        guest.mkdir("tree/a")
    with pytest.raises(Invalid):
        guest.listdir("tree/a/file")
    assert guest.move("tree/a", "tree/b/c").kind == "directory"
    assert [entry.name for entry in guest.listdir("tree")] == ["b"]
    assert [entry.name for entry in guest.listdir("tree", 5)] == ["b", "c", "file"]
    guest.remove("tree")
    for call in (guest.stat, guest.listdir, guest.remove, lambda path: guest.move(path, "x")):
        with pytest.raises(NotFound, match="/home/user/tree"):
            call("tree")
    with pytest.raises(Invalid):
        guest.remove("/")


def test_a_folder_moves_to_another_file_system_with_its_owner(guest):
    sh(guest, "mkdir /other; mount -t tmpfs other /other", user="root")
    guest.put("travels/file", b"x")
    guest.move("travels", "/other/arrived")
    assert sh(guest, "stat -c %U /other/arrived /other/arrived/file").split() == ["user", "user"]


def test_a_name_that_is_not_utf8_is_listed_and_can_be_read(guest):
    sh(guest, r"mkdir odd; echo hi > odd/$(printf 'a\377')")
    (entry,) = guest.listdir("odd")
    assert entry.name == "a\\xff" and read(guest, entry.path) == b"hi\n"


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
def test_a_tar_is_unpacked_for_the_user(guest, mode):
    members = {"./a/run": b"echo ran", "a/soft": (tarfile.SYMTYPE, "run"), "hard": (tarfile.LNKTYPE, "a/run")}
    assert guest.unpack("/unpacked", tar(members, mode)) == 3
    assert sh(guest, "a/soft; stat -c '%U %a %h' hard a", cwd="/unpacked").split("\n") == [
        "ran",
        "user 755 2",
        "user 755 2",
    ]


WHOLE = tar({"one": b"1" * 600, "two": b"2"})


@pytest.mark.parametrize(
    "archive",
    [
        b"",
        b"plain text" * 100,
        WHOLE[:700],
        WHOLE[:1536],
        WHOLE[:1536] + b"!" + WHOLE[1537:],
        gzip.compress(WHOLE)[:-4],
        tar({"../out": b""}),
    ],
    ids=["empty", "text", "cut in a file", "cut between files", "damaged header", "cut gzip", "climbing"],
)
def test_a_bad_archive_is_invalid(guest, archive):
    with pytest.raises(Invalid, match="archive"):
        guest.unpack("bad", archive)


def test_an_archive_that_inflates_fills_the_disk_and_not_the_agent(hosted, guest):
    bomb = tar({"zeros": bytes(100 * MIB)}, "w:gz")
    before = hosted.peak_memory()
    with pytest.raises(DiskFull):
        guest.unpack("bomb", bomb)
    guest.remove("bomb")
    assert hosted.peak_memory() < before + 16 * MIB


@pytest.mark.parametrize(
    ("patterns", "names"),
    [
        (["*.txt"], ["a.txt"]),
        (["**/*.txt", "a.txt"], ["a.txt", "out/b.txt", "out/sub/c.txt"]),
        (["out"], ["out/.hidden", "out/b.txt", "out/sub/c.txt"]),
        (["./out/sub/**"], ["out/sub/c.txt"]),
        (["/etc/passw?", "../../etc/group"], ["etc/passwd", "etc/group"]),
        (["[x].log"], ["[x].log"]),
        (["nothing", "", "pipe"], []),
    ],
)
def test_artifact_patterns(guest, patterns, names):
    script = "mkdir -p out/sub; touch a.txt [x].log out/b.txt out/.hidden out/sub/c.txt; ln -sfn .. out/up; mkfifo pipe"
    sh(guest, f"{script} || true", cwd="/srv/job", make_cwd=True)
    assert list(guest.glob(patterns, cwd="/srv/job")) == names
    assert len(guest.glob(patterns, cwd="/srv/job", most=1)) == min(1, len(names))


def test_a_watcher_sees_changes_in_new_folders_too(guest):
    guest.mkdir("watched")
    flat, deep = guest.watch("watched"), guest.watch("watched", recursive=True)
    sh(guest, "echo x > a; chmod 600 a; mv a b; rm b; mkdir sub; touch sub/early", cwd="watched")
    kinds = [("a", "create"), ("a", "write"), ("a", "chmod"), ("a", "rename"), ("b", "create"), ("b", "remove")]
    expected = [Change(*pair) for pair in [*kinds, ("sub", "create")]]
    assert guest.changes(flat, 5) == expected
    assert guest.changes(deep, 5) == [*expected, Change("sub/early", "create")]
    guest.remove("watched/sub/early")
    assert (guest.changes(flat), guest.changes(deep, 5)) == ([], [Change("sub/early", "remove")])
    guest.unwatch(flat)
    with pytest.raises(NotFound):
        guest.changes(flat)
