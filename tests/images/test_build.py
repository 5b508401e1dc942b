"""The guest's files, as built from Debian's packages."""

import hashlib
import os
import re
import shutil
import subprocess

import pytest

from appliance.errors import Invalid, Unavailable
from appliance.images import build_guest, debian, install_guest
from appliance.images import guest as guest_module
from appliance.layout import Layout, cache_folder
from appliance.machines.images import Images

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def built():
    return build_guest()


def unsquashfs(*arguments):
    return subprocess.run(["unsquashfs", *arguments], capture_output=True, check=True).stdout.decode()


def test_a_change_to_the_agent_rebuilds_only_the_system_drive(built, tmp_path, monkeypatch):
    for shelf in cache_folder().glob("debian-*"):
        shutil.copytree(shelf, tmp_path / "cache" / shelf.name, ignore=shutil.ignore_patterns(".*"))
    shutil.copytree(guest_module.SOURCES, tmp_path / "rootfs")
    (tmp_path / "rootfs/agent/added.py").write_text("CHANGED = True\n")
    monkeypatch.setenv("FUMEHOOD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(guest_module, "SOURCES", tmp_path / "rootfs")
    monkeypatch.setattr(debian, "bootstrap", lambda *_: pytest.fail("Debian was built again"))

    changed = build_guest()
    assert changed.key != built.key and changed.base_digest == built.base_digest
    assert "agent/__pycache__/added.cpython-313.pyc" in unsquashfs("-l", changed.system_drive, "opt")
    assert build_guest(pytest.fail) == changed

    # The data folder needs the cache no more, and keeps one guest.
    layout = Layout(tmp_path / "data")
    layout.create()
    for each in (built, changed, changed):
        digest = install_guest(layout, each)
    shutil.rmtree(tmp_path / "cache")
    images = Images(layout.images)
    assert list(layout.images.glob("guest-*")) == [images.guest()]
    assert unsquashfs("-cat", images.guest() / "system.squashfs", "opt/fumehood/agent/added.py") == "CHANGED = True\n"
    with open(images.find(digest), "rb") as base:
        assert digest == f"sha256:{hashlib.file_digest(base, 'sha256').hexdigest()}"
    shutil.rmtree(layout.root)


def test_a_prebuilt_folder_is_used_as_it_is_unless_it_is_incomplete(built, tmp_path, monkeypatch):
    exported = built.export(tmp_path / "guest")
    monkeypatch.setenv("FUMEHOOD_GUEST", str(exported.folder))
    monkeypatch.setattr(guest_module, "cached", pytest.fail)
    assert build_guest() == exported
    exported.kernel.chmod(0o644)
    os.truncate(exported.kernel, 100)
    with pytest.raises(Invalid, match="kernel is not of the size"):
        build_guest()
    shutil.rmtree(exported.folder)


def test_base_keeps_no_trace_of_the_machine_that_built_it(built):
    listing = unsquashfs("-ll", built.base_image, "etc/apt", "var/lib/apt", "var/cache/apt", "var/log")
    files = [line.split()[-1] for line in listing.splitlines() if line.startswith("-") and line.split()[2] != "0"]
    assert files and not [file for file in files if re.search("/lists/|/cache/|/log/|sources|mmdebstrap", file)]
    assert unsquashfs("-cat", built.base_image, "etc/resolv.conf", "etc/hostname") == "sandbox\n"


def test_the_packages_are_listed_for_the_bill_of_materials(built):
    names = {drive: {each["name"] for each in packages} for drive, packages in built.packages().items()}
    assert {"apt", "bash", "curl", "git", "nodejs", "npm", "python3-pip", "python3-venv"} <= names["base"]
    assert any(name.startswith("linux-image-") for name in names["system"])


def test_the_mirror_can_be_named(monkeypatch):
    monkeypatch.setenv("FUMEHOOD_DEBIAN_MIRROR", "http://mirror.corp.example/debian")
    monkeypatch.delenv("FUMEHOOD_DEBIAN_SECURITY_MIRROR", raising=False)
    assert debian.sources() == ["deb http://mirror.corp.example/debian trixie main"]


def test_a_mirror_without_debian_is_named_in_one_line(tmp_path, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_DEBIAN_MIRROR", "copy:///nonexistent/debian")
    with pytest.raises(
        Unavailable, match=r"^building base from Debian's packages failed: .*/nonexistent/debian"
    ) as caught:
        debian.bootstrap(debian.Recipe.named("base", "apt"), tmp_path / "root.squashfs", lambda step: None)
    assert "\n" not in str(caught.value)
