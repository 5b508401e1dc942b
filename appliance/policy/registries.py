"""The paths of a container registry's API, and the scope of the token that each request needs."""

import re
from urllib.parse import parse_qsl

from appliance.errors import Invalid
from appliance.policy import paths
from appliance.policy.requests import Request

PING = ("v2",)

_NAME = r"[a-z0-9][a-z0-9._-]*+(?:/[a-z0-9][a-z0-9._-]*+)*"
_REPOSITORY = re.compile(rf"/v2/({_NAME})/(?:tags/list|blobs/uploads/[^/]*|(?:manifests|blobs|referrers)/[^/]+)")
_ACTIONS = {"GET": "pull", "HEAD": "pull", "DELETE": "delete"}


def is_api(path: paths.Segments) -> bool:
    """Other paths get no token, since one of them may be the token server, which would hand the guest a new one."""
    return path in (PING, ("v2", "_catalog")) or bool(_repository(path))


def scopes(request: Request) -> tuple[str, ...]:
    path = paths.segments(paths.normalise(request.path))
    if not (name := _repository(path)):
        return () if path == PING else ("registry:catalog:*",)
    return (
        f"repository:{name}:{_ACTIONS.get(request.method, 'pull,push')}",
        *(f"repository:{source}:pull" for source, _ in mounts(request)),
    )


def mounts(request: Request) -> list[tuple[str, str]]:
    """Return the repository and the digest of the blob that the request would mount, if any. Raises Invalid."""
    pairs = parse_qsl(request.query.replace(";", "&"))
    sources, digests = ([value for key, value in pairs if key == wanted] for wanted in ("from", "mount"))
    if not sources:
        return []
    if len(sources) > 1 or len(digests) != 1 or not re.fullmatch(_NAME, sources[0]) or "/" in digests[0]:
        raise Invalid("a mount needs one repository in from= and one digest in mount=")
    return [(sources[0], digests[0])]


def _repository(path: paths.Segments) -> str:
    text = "/" + "/".join(path) + "/" * (path[-2:] == ("blobs", "uploads"))
    match = _REPOSITORY.fullmatch(text)
    return match[1] if match else ""
