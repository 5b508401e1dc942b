"""What a request makes its server read with the gateway's credential: a mounted blob, or the source of an S3 copy."""

import re
from urllib.parse import parse_qsl, quote, unquote, unquote_plus

from appliance.errors import Invalid
from appliance.policy import registries
from appliance.policy.hosts import is_address, normalise_host
from appliance.policy.requests import Request
from appliance.policy.secrets import Binding

COPY_SOURCE = "x-amz-copy-source"

_SOURCE = re.compile(r"/?([A-Za-z0-9][A-Za-z0-9._-]{0,254})/(.+)", re.DOTALL)
_S3_LABEL = re.compile(r"(?:^|\.)(s3(?:-[^.]*)?\.)")


def of(request: Request, secret: Binding) -> list[Request]:
    """Return the GET requests that would read the same. Raises Invalid if the source is unclear."""
    if secret.auth.kind == "registry":
        places = [(request.host, f"/v2/{name}/blobs/{digest}") for name, digest in registries.mounts(request)]
    elif secret.auth.kind == "aws":
        places = _copied(request, secret)
    else:
        return []
    return [Request(request.scheme, host, request.port, "GET", quote(path, "/:")) for host, path in places]


def _copied(request: Request, secret: Binding) -> list[tuple[str, str]]:
    in_query = [value for key, value in parse_qsl(request.query) if key.lower() == COPY_SOURCE]
    if not (sources := [*request.copy_sources, *in_query]):
        return []
    source = sources[0].strip()
    if len(sources) > 1 or len(source) > 4096 or "#" in source:
        raise Invalid(f'it needs one {COPY_SOURCE} of at most 4096 characters, without "#"')
    places = []
    # Servers differ on whether "+" is a space, and on whether they decode before they cut off the version.
    for decode in (unquote, unquote_plus):
        for text in (decode(source.partition("?")[0]), decode(source).partition("?")[0]):
            if not (match := _SOURCE.fullmatch(text)):
                raise Invalid(f"its {COPY_SOURCE} is not of the form BUCKET/KEY")
            bucket, key = match.groups()
            endpoint, in_path = _addressing(request.host, secret, bucket)
            if endpoint:
                places.append((normalise_host(f"{bucket}.{endpoint}"), f"/{key}"))
            if in_path:
                places.append((request.host, f"/{bucket}/{key}"))
    return list(dict.fromkeys(places))


def _addressing(host: str, secret: Binding, bucket: str) -> tuple[str, bool]:
    """Return the host without its bucket if it may name one, and whether buckets may be named in the path."""
    if labels := list(_S3_LABEL.finditer(host)):
        return (host[start:], False) if (start := labels[-1].start(1)) else ("", True)
    parent, named = host.partition(".")[2], {rule.host for rule in secret.send_to}
    if is_address(host) or not parent or f"*.{host}" in named:
        return "", True
    if parent in named or (host not in named and f"*.{parent}" in named):
        return parent, False
    if any(rule.host == host and rule.path[:1] == (bucket,) for rule in secret.send_to):
        return "", True
    return parent, True  # Nothing says which it is, so both must be allowed.
