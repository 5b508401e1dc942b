"""Tells which requests of git's smart HTTP protocol fetch, and which push."""

from urllib.parse import unquote

from appliance.policy.paths import Segments

SERVICES = {"GIT-FETCH": "git-upload-pack", "GIT-PUSH": "git-receive-pack"}
_BY_LAST_SEGMENT = {service: verb for verb, service in SERVICES.items()}
_BY_QUERY = {f"service={service}": verb for verb, service in SERVICES.items()}


def verb(method: str, parts: Segments, query: str) -> str:
    """GIT-FETCH or GIT-PUSH for a request exactly as git makes it, else nothing. Allow rules go by this."""
    if method == "GET" and parts[-2:] == ("info", "refs"):
        return _BY_QUERY.get(query, "")
    if method == "POST" and parts and not query:
        return _BY_LAST_SEGMENT.get(parts[-1], "")
    return ""


def possible_verbs(folded: Segments, query: str) -> list[str]:
    """What a lenient server might take the request for. Deny rules go by this."""
    asked = unquote(query).lower() if folded[-2:] == ("info", "refs") else ""
    return [verb for verb, service in SERVICES.items() if service in asked or folded[-1:] == (service,)]
