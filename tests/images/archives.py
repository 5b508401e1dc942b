"""Makes container images for tests, as `docker save` and as OCI archives."""

import gzip
import hashlib
import io
import json
import tarfile

from appliance.images.oci_archive import ARCHITECTURE

OCI = "application/vnd.oci.image"


def entry(name, content=b"", type=tarfile.REGTYPE, **fields):
    member = tarfile.TarInfo(name)
    member.type, member.size, member.mtime = type, len(content), 1_700_000_000
    member.mode = 0o644 if type == tarfile.REGTYPE else 0o755
    for field, value in fields.items():
        setattr(member, field, value)
    return member, content


def folder(name, **fields):
    return entry(name, type=tarfile.DIRTYPE, **fields)


def symlink(name, target, **fields):
    return entry(name, type=tarfile.SYMTYPE, linkname=target, **fields)


def hardlink(name, target):
    return entry(name, type=tarfile.LNKTYPE, linkname=target)


def tar(*entries):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for member, content in entries:
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def sha(data):
    return hashlib.sha256(data).hexdigest()


def config_of(layers, architecture=ARCHITECTURE, **settings):
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{sha(layer)}" for layer in layers]}
    return json.dumps({"architecture": architecture, "os": "linux", "config": settings, "rootfs": rootfs}).encode()


def docker_archive(*images):
    """Each image is its tag, its layers and its configuration."""
    files, manifest = {}, []
    for tag, layers, config in images:
        names = [f"{sha(layer)}/layer.tar" for layer in layers]
        files |= {f"{sha(config)}.json": config, **dict(zip(names, layers, strict=True))}
        manifest.append({"Config": f"{sha(config)}.json", "RepoTags": [tag], "Layers": names})
    files["manifest.json"] = json.dumps(manifest).encode()
    return tar(*(entry(name, content) for name, content in files.items()))


def saved(*layers, **settings):
    return docker_archive(("example/tool:1", layers, config_of(layers, **settings)))


def oci_archive(*platforms):
    """One name for an index of images, each given as its layers and its configuration."""
    files = {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}

    def blob(kind, content):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        files[f"blobs/sha256/{sha(content)}"] = content
        return {"mediaType": f"{OCI}.{kind}", "digest": f"sha256:{sha(content)}", "size": len(content)}

    manifests = []
    for layers, config in platforms:
        blobs = [blob("layer.v1.tar+gzip", gzip.compress(layer, 1)) for layer in layers]
        manifest = {"schemaVersion": 2, "config": blob("config.v1+json", config), "layers": blobs}
        platform = {"os": "linux", "architecture": json.loads(config)["architecture"]}
        manifests.append({**blob("manifest.v1+json", manifest), "platform": platform})
    index = blob("index.v1+json", {"schemaVersion": 2, "manifests": manifests})
    index["annotations"] = {"org.opencontainers.image.ref.name": "example/tool:1"}
    files["index.json"] = json.dumps({"schemaVersion": 2, "manifests": [index]}).encode()
    return tar(*(entry(f"./{name}", content) for name, content in files.items()))
