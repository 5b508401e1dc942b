"""Reads a `docker save` or OCI archive: which image it holds, its settings, and its layers with their digests."""

import bz2
import gzip
import hashlib
import json
import lzma
import platform
import posixpath
import re
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import zstandard

from appliance.errors import Invalid

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
MOST_MEMBERS = 10_000
MOST_LAYERS = 256
LARGEST_DOCUMENT = 4 << 20
LARGEST_SETTINGS = 256 << 10
NOT_AN_IMAGE = "this is not an image archive; make one with `docker save`, `podman save` or `skopeo copy`"

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True),
}
_NAME_ANNOTATIONS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
_DIGEST = re.compile(r"sha256:([0-9a-f]{64})")


@dataclass(frozen=True)
class Candidate:
    names: list[str]
    config: str  # This and the layers are members of the archive.
    layers: list[str]


@dataclass(frozen=True)
class Described:
    name: str
    settings: dict[str, Any]  # `env`, `user` and `workdir`.
    layers: list[tuple[str, str]]  # Each one's member, and the digest of its uncompressed content.


class StrictMember(tarfile.TarInfo):
    """tarfile takes a damaged header for the end of the archive, and would drop the rest in silence."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "StrictMember":
        try:
            return super().fromtarfile(archive)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(str(error)) from None


def decompressed(file: IO[bytes]) -> IO[bytes]:
    """`file` itself, or what it inflates to. Labels on layers are often wrong, so this goes by the first bytes."""
    start = file.read(8)
    file.seek(0)
    return next((reader(file) for magic, reader in _DECOMPRESSORS.items() if start.startswith(magic)), file)


class Archive:
    """Nothing is extracted: members are read in place, and their names never become paths."""

    def __init__(self, file: IO[bytes]) -> None:
        try:
            self._tar = tarfile.TarFile(fileobj=file, tarinfo=StrictMember)
        except tarfile.ReadError:
            raise Invalid(NOT_AN_IMAGE) from None
        self._members: dict[str, tarfile.TarInfo] = {}
        for number, member in enumerate(self._tar):
            if number == MOST_MEMBERS:
                raise Invalid(NOT_AN_IMAGE)
            self._members[posixpath.normpath(member.name)] = member

    def open(self, name: str) -> IO[bytes]:
        member = self._members.get(posixpath.normpath(name))
        if not member or (file := self._tar.extractfile(member)) is None:
            raise Invalid(f"the archive is incomplete: it lacks {name[:100]}")
        return file

    def describe(self, tag: str = "") -> Described:
        """The one image for this host, of those that have the name `tag` if that is given."""
        candidates = list(self._candidates())
        listed = ", ".join(dict.fromkeys(name for one in candidates for name in one.names))[:500] or "none with a name"
        if tag and not (candidates := [one for one in candidates if _is_named(one, tag)]):
            raise Invalid(f'the archive has no image "{tag}"; it has {listed}', field="tag")
        configs = {one.config: (one, self._document(one.config)) for one in candidates}.values()
        fitting = [(one, config) for one, config in configs if _platform(config) == f"linux/{ARCHITECTURE}"]
        if not fitting:
            found = ", ".join(sorted({_platform(config) for _, config in configs} - {"unknown/unknown"}))[:200]
            raise Invalid(f"the image is for {found or 'no platform'}, and this host runs linux/{ARCHITECTURE}")
        if len(fitting) > 1:
            raise Invalid(f"the archive holds {len(fitting)} images ({listed}); choose one with --tag", field="tag")
        ((chosen, config),) = fitting
        digests = config["rootfs"]["diff_ids"] or []
        if len(chosen.layers) > MOST_LAYERS:
            raise Invalid(f"an image is limited to {MOST_LAYERS} layers, and this has {len(chosen.layers)}")
        layers = list(zip(chosen.layers, digests, strict=True))
        return Described(tag or next(iter(chosen.names), ""), _settings(config.get("config") or {}), layers)

    def _candidates(self) -> Iterator[Candidate]:
        if "manifest.json" in self._members:
            for entry in self._document("manifest.json"):
                yield Candidate(entry.get("RepoTags") or [], entry["Config"], entry["Layers"] or [])
        elif "index.json" in self._members:
            yield from self._indexed(self._document("index.json"), [], depth=0)
        else:
            raise Invalid(NOT_AN_IMAGE)

    def _indexed(self, document: Any, names: list[str], depth: int) -> Iterator[Candidate]:
        if "manifests" not in document:
            yield Candidate(names, _blob(document["config"]), [_blob(layer) for layer in document["layers"] or []])
        elif depth < 2:
            for entry in document["manifests"][:200]:
                # An index may list platforms that were not saved with it.
                if depth == 0 or _blob(entry) in self._members:
                    annotations = entry.get("annotations") or {}
                    own = [annotations[key] for key in _NAME_ANNOTATIONS if key in annotations]
                    yield from self._indexed(self._document(_blob(entry)), names + own, depth + 1)

    def _document(self, name: str) -> Any:
        data = self.open(name).read(LARGEST_DOCUMENT + 1)
        if len(data) > LARGEST_DOCUMENT:
            raise Invalid(f"the archive's {name[:100]} is over the limit of {LARGEST_DOCUMENT >> 20} MiB")
        named = re.search(r"([0-9a-f]{64})(\.json)?$", name)
        if named and named[1] != hashlib.sha256(data).hexdigest():
            raise Invalid(f"the archive is damaged: {name[:100]} does not match its digest")
        return json.loads(data)


def _blob(descriptor: dict[str, Any]) -> str:
    if not (match := _DIGEST.fullmatch(descriptor["digest"])):
        raise Invalid("the archive uses another digest than SHA-256")
    return f"blobs/sha256/{match[1]}"


def _is_named(candidate: Candidate, tag: str) -> bool:
    return any(f"/{name}".endswith((f"/{tag}", f"/{tag}:latest")) for name in candidate.names)


def _platform(config: dict[str, Any]) -> str:
    return f"{config.get('os', 'unknown')}/{config.get('architecture', 'unknown')}"


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    pairs = (entry.partition("=") for entry in config.get("Env") or [])
    env = {name: value for name, found, value in pairs if name and found}
    user, workdir = config.get("User") or "", config.get("WorkingDir") or ""
    text = "".join([*env, *env.values(), user, workdir])
    if "\0" in text or len(text.encode()) > LARGEST_SETTINGS:
        raise Invalid(f"the image's environment has a NUL, or is over the limit of {LARGEST_SETTINGS >> 10} KiB")
    return {"env": env, "user": user, "workdir": posixpath.join("/", workdir) if workdir else ""}
