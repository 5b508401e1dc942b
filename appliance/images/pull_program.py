"""Runs inside a sandbox: fetches one image from a registry and writes it as an OCI archive.

It knows no credential, since the gateway adds that, and it needs only the standard library. The host trusts nothing of
the result, and reads it like an uploaded archive.
"""

import hashlib
import http.client
import io
import json
import re
import shutil
import sys
import tarfile
import urllib.request
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode

LARGEST_MANIFEST = 4 << 20
SILENT_SECONDS = 300
MANIFESTS = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)


class Failure(Exception):
    """A cause for the person who asked for the pull."""


class Repository:
    def __init__(self, url: str) -> None:
        self.url, self.token = url, ""

    def open(self, path: str) -> Any:
        request = urllib.request.Request(self.url + path, headers={"Accept": ", ".join(MANIFESTS)})
        for is_last in (False, True):
            if self.token:  # Blobs are often redirected to a store that must not get it.
                request.add_unredirected_header("Authorization", f"Bearer {self.token}")
            try:
                return urllib.request.urlopen(request, timeout=SILENT_SECONDS)
            except HTTPError as refusal:
                challenge = refusal.headers.get("WWW-Authenticate", "")
                if is_last or refusal.code != 401 or not challenge.lower().startswith("bearer "):
                    raise
                self.token = anonymous_token(challenge)

    def manifest(self, reference: str) -> tuple[bytes, Any]:
        with self.open(f"manifests/{reference}") as reply:
            data = reply.read(LARGEST_MANIFEST + 1)
        if len(data) > LARGEST_MANIFEST:
            raise Failure(f"the manifest is over the limit of {LARGEST_MANIFEST >> 20} MiB")
        if ":" in reference and digest_of(data) != reference:
            raise Failure(f"the registry sent another manifest than {reference}")
        return data, json.loads(data)


def anonymous_token(challenge: str) -> str:
    """Get the token that a registry wants even for a public repository."""
    asked = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
    realm = asked.pop("realm")
    if not realm.startswith(("https://", "http://")):
        raise Failure("the registry's token service has no HTTP address")
    query = urlencode({name: asked[name] for name in ("service", "scope") if name in asked})
    with urllib.request.urlopen(f"{realm}{'&' if '?' in realm else '?'}{query}", timeout=SILENT_SECONDS) as reply:
        answer = json.loads(reply.read(LARGEST_MANIFEST))
    return str(answer.get("token") or answer["access_token"])


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def member(digest: str, size: int) -> tarfile.TarInfo:
    if not re.fullmatch("sha256:[0-9a-f]{64}", digest):
        raise Failure("the image uses another digest than SHA-256")
    info = tarfile.TarInfo(f"blobs/sha256/{digest[7:]}")
    info.size = size
    return info


def for_this_host(entries: list[Any], architecture: str) -> str:
    digests: dict[str, str] = {}
    for entry in entries:
        platform = entry.get("platform") or {}
        digests.setdefault(
            f"{platform.get('os', 'unknown')}/{platform.get('architecture', 'unknown')}", entry["digest"]
        )
    if f"linux/{architecture}" not in digests:
        found = ", ".join(sorted(digests.keys() - {"unknown/unknown"})) or "no platform"
        raise Failure(f"the image is for {found[:200]}, and this host runs linux/{architecture}")
    return digests[f"linux/{architecture}"]


def pull(url: str, reference: str, architecture: str, limit: str, path: str) -> None:
    repository = Repository(url)
    data, manifest = repository.manifest(reference)
    if "manifests" in manifest:
        data, manifest = repository.manifest(for_this_host(manifest["manifests"], architecture))
    blobs = {blob["digest"]: int(blob["size"]) for blob in (manifest["config"], *manifest["layers"])}
    size = sum(blobs.values())
    if size > int(limit):
        raise Failure(f"its layers take {size >> 20} MiB, which is over the limit of {int(limit) >> 20} MiB")
    if size > shutil.disk_usage(path.rpartition("/")[0]).free:
        raise Failure(f"its layers take {size >> 20} MiB, which the sandbox's disk cannot hold; give it more disk_mib")
    print(f"Manifest {digest_of(data)}", flush=True)
    index = json.dumps({"schemaVersion": 2, "manifests": [{"digest": digest_of(data), "size": len(data)}]}).encode()
    with tarfile.open(path, "w", copybufsize=1 << 20) as archive:  # type: ignore[call-overload]
        head = tarfile.TarInfo("index.json")
        head.size = len(index)
        archive.addfile(head, io.BytesIO(index))
        archive.addfile(member(digest_of(data), len(data)), io.BytesIO(data))
        for digest, size in blobs.items():
            info = member(digest, size)
            print(f"Fetching {digest[:19]}, {size:,} bytes", flush=True)
            with repository.open(f"blobs/{digest}") as reply:
                archive.addfile(info, reply)


def explain(refusal: HTTPError) -> str:
    text = " ".join(refusal.read(4096).decode(errors="replace").split())
    if refusal.headers.get("X-Fumehood-Reason"):
        return f"the gateway answered {refusal.code}: {text[:400]}"
    said = "; ".join(re.findall(r'"message": ?"([^"]*)"', text)) or text
    hint = "; name a registry: secret that may read this repository" if refusal.code in (401, 403) else ""
    return f"the registry answered {refusal.code}: {said[:300] or refusal.reason}{hint}"


if __name__ == "__main__":
    try:
        pull(*sys.argv[1:])
    except Failure as failure:
        sys.exit(str(failure))
    except HTTPError as refusal:
        sys.exit(explain(refusal))
    except (OSError, http.client.HTTPException) as error:
        sys.exit(f"the pull broke off: {error}")
    except (ValueError, LookupError, TypeError, AttributeError):
        sys.exit("the answer is not an OCI or Docker image's manifest; is this a registry, and this an image?")
