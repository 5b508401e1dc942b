"""Fetching Firecracker's release, from a server on loopback that stands in for the makers'."""

import functools
import hashlib
import http.server
import io
import os
import tarfile
import threading

import pytest

from appliance.errors import Unavailable
from appliance.images import firecracker

RELEASE = firecracker.RELEASE


@pytest.fixture
def archive(tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "x86_64.tgz", "w:gz") as tar:
        suffix = f"-{RELEASE}-x86_64"
        for name in (f"firecracker{suffix}", f"firecracker{suffix}.debug", f"jailer{suffix}", "LICENSE"):
            entry = tarfile.TarInfo(f"release{suffix}/{name}")
            entry.size = len(name)
            tar.addfile(entry, io.BytesIO(name.encode()))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(firecracker, "URL", f"http://127.0.0.1:{server.server_port}/{{arch}}.tgz")
        monkeypatch.setenv("FUMEHOOD_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield tmp_path / "x86_64.tgz"
        server.shutdown()


def test_the_pinned_archive_gives_the_two_programs(archive, monkeypatch):
    monkeypatch.setitem(firecracker.SHA256, "x86_64", hashlib.sha256(archive.read_bytes()).hexdigest())
    folder = firecracker.download(arch="x86_64")
    assert sorted(os.listdir(folder)) == ["LICENSE", "firecracker", "jailer"]
    assert (folder / "firecracker").read_text() == f"firecracker-{RELEASE}-x86_64"
    assert os.access(folder / "jailer", os.X_OK)


def test_any_other_archive_is_refused(archive):
    with pytest.raises(Unavailable, match="its SHA-256 is"):
        firecracker.download(arch="x86_64")


def test_a_failed_download_names_the_way_out(archive):
    with pytest.raises(Unavailable, match=r"404.*FUMEHOOD_FIRECRACKER"):
        firecracker.download(arch="aarch64")
