"""Handlers for an Upstream: package mirrors and a git server, each behind a login."""

import base64
import hashlib
import io
import json
import os
import subprocess
import tarfile
import zipfile
from email.utils import formatdate
from urllib.parse import unquote


def behind_login(user, password, handler):
    expected = "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()

    def guarded(call):
        if call.headers["Authorization"] == expected:
            handler(call)
        else:
            call.reply("log in", 401, {"WWW-Authenticate": 'Basic realm="test"'})

    return guarded


def static(files):
    """Serves `files`, a mapping from a path to its content and type."""

    def handler(call):
        if found := files.get(unquote(call.path).replace("/./", "/")):
            call.reply(found[0], headers={"Content-Type": found[1]})
        else:
            call.reply("no such file", 404)

    return handler


def git_backend(root):
    """`git http-backend` on the bare repositories under `root`."""

    def handler(call):
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": call.headers.get("Git-Protocol", ""),
            "REMOTE_USER": "agent",
            "REQUEST_METHOD": call.method,
            "PATH_INFO": call.path,
            "QUERY_STRING": call.query,
            "CONTENT_TYPE": call.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": call.headers.get("Content-Encoding", ""),
        }
        output = subprocess.run(["git", "http-backend"], input=call.body, env=variables, capture_output=True).stdout
        head, _, body = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
        call.reply(body, int(headers.pop("Status", "200")[:3]), headers)

    return handler


def python_index(folder, name):
    """The files of an index at `folder`/simple/ whose one wheel lies outside that folder."""
    wheel, info = io.BytesIO(), f"{name}-1.0.dist-info"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr(f"{name}.py", f"print('hello from {name}')\n")
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "".join(f"{path},,\n" for path in [*archive.namelist(), f"{info}/RECORD"]))
    file = f"{name}-1.0-py3-none-any.whl"
    return {
        f"{folder}/simple/{name}/": (f'<!DOCTYPE html><a href="../../packages/{file}">{file}</a>', "text/html"),
        f"{folder}/packages/{file}": (wheel.getvalue(), "application/octet-stream"),
    }


def node_registry(folder, name, origin, tarball):
    """The files of a registry at `folder` whose one package lies at the path `tarball` of `origin`."""
    manifest, packed = {"name": name, "version": "1.0.0"}, io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for file, text in {
            "package.json": json.dumps(manifest),
            "index.js": f"console.log('hello from {name}')",
        }.items():
            entry = tarfile.TarInfo(f"package/{file}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    dist = {"tarball": origin + tarball, "shasum": hashlib.sha1(packed.getvalue()).hexdigest()}
    document = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": {**manifest, "dist": dist}}}
    return {
        f"{folder}/{name}": (json.dumps(document), "application/json"),
        tarball: (packed.getvalue(), "application/octet-stream"),
    }


def debian_archive(folder, name, scratch):
    """The files of a signed archive at `folder` with one package, and the armoured key that signed it."""
    control = (
        f"Package: {name}\nVersion: 1.0\nArchitecture: all\nMaintainer: Tests <tests@example.org>\nDescription: test\n"
    )
    for path, text in {"DEBIAN/control": control, f"usr/share/{name}": f"hello from {name}\n"}.items():
        (scratch / "tree" / path).parent.mkdir(parents=True, exist_ok=True)
        (scratch / "tree" / path).write_text(text)
    subprocess.run(["chmod", "-R", "u=rwX,go=rX,g-s", scratch / "tree"], check=True)
    _run("dpkg-deb", "--root-owner-group", "--build", scratch / "tree", scratch / "package.deb")
    deb = (scratch / "package.deb").read_bytes()
    packages = f"{control}Filename: pool/{name}.deb\nSize: {len(deb)}\nSHA256: {hashlib.sha256(deb).hexdigest()}\n"
    release = (
        f"Suite: trixie\nCodename: trixie\nDate: {formatdate(1_700_000_000, usegmt=True)}\n"
        "Architectures: all amd64 arm64\nComponents: main\nSHA256:\n"
        f" {hashlib.sha256(packages.encode()).hexdigest()} {len(packages)} main/binary-all/Packages\n"
    )
    home = scratch / "gpg"
    home.mkdir(mode=0o700)
    gpg = ("gpg", "--homedir", home, "--batch", "--faked-system-time", "1700000000!", "--passphrase", "")
    try:
        _run(*gpg, "--quick-generate-key", "Test mirror", "ed25519", "sign", "never")
        signed, key = _run(*gpg, "--clearsign", input=release.encode()), _run(*gpg, "--armor", "--export")
    finally:
        _run("gpgconf", "--homedir", home, "--kill", "gpg-agent")
    files = {
        "dists/trixie/InRelease": signed,
        "dists/trixie/main/binary-all/Packages": packages,
        f"pool/{name}.deb": deb,
    }
    return {f"{folder}/{path}": (data, "application/octet-stream") for path, data in files.items()}, key.decode()


def _run(*command, input=b""):
    return subprocess.run(command, input=input, capture_output=True, check=True).stdout
