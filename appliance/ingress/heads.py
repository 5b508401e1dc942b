"""Reads and rewrites the heads of requests and replies. There is no I/O here."""

import re
from collections.abc import Iterable

import h11

from appliance.environment import host_settings
from appliance.ports import names

Headers = list[tuple[bytes, bytes]]

_HOP_BY_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"upgrade", b"expect"}
_FRAMING = {b"content-length", b"transfer-encoding"}
_NOT_FOR_GUESTS = re.compile(
    rb"host|cookie|forwarded|x-real-ip|x-access-token|(?:x-forwarded|e2b|proxy|x-fumehood)-.*", re.IGNORECASE
)
# nginx obeys the first kind, and browsers apply the next three to more than this origin.
_NOT_FROM_GUESTS = re.compile(
    rb"x-accel-.*|clear-site-data|strict-transport-security|alt-svc|(?:proxy|x-fumehood)-.*", re.IGNORECASE
)
_OUR_COOKIE = re.compile(rb"\s*(?:__Host-)?fumehood_", re.IGNORECASE)
_COOKIE_DOMAIN = re.compile(rb";\s*domain\s*=[^;]*", re.IGNORECASE)


def header(message: h11.Request, name: str) -> str:
    wanted = name.lower().encode()
    return b", ".join(value for key, value in message.headers if key == wanted).decode("latin-1")


def _cookie_name() -> str:
    return "__Host-fumehood_link" if host_settings.HTTPS else "fumehood_link"


def _cookies(request: h11.Request) -> list[bytes]:
    return [one.strip() for key, value in request.headers if key == b"cookie" for one in value.split(b";")]


def link_cookie(request: h11.Request) -> str:
    start = f"{_cookie_name()}=".encode()
    return next((one.removeprefix(start).decode("latin-1") for one in _cookies(request) if one.startswith(start)), "")


def set_link_cookie(secret: str) -> str:
    return f"{_cookie_name()}={secret}; Path=/; HttpOnly; SameSite=Lax{'; Secure' if host_settings.HTTPS else ''}"


def is_from_elsewhere(request: h11.Request, sandbox_id: str) -> bool:
    """Whether a page that is not this sandbox's makes the browser call it. Leading a visitor here is no call.

    All sandboxes are one site to a browser, so it would send the link's cookie for any of their pages.
    """
    site, origin = header(request, "sec-fetch-site"), header(request, "origin")
    if site in ("same-origin", "none"):
        return False
    if origin:
        named = names.parse_host(origin.removeprefix(f"{names.scheme()}://"))
        return named is None or named[0] != sandbox_id
    return bool(site) and header(request, "sec-fetch-mode") != "navigate"


def for_guest(request: h11.Request, port: int) -> h11.Request:
    """Return the request as a browser inside the sandbox would send it, since dev servers refuse other host names."""
    host, local = header(request, "host"), f"localhost:{port}"
    own_origin = f"{names.scheme()}://{host}".lower().encode("latin-1")
    headers: Headers = [(b"Host", local.encode())]
    for key, value in _end_to_end(request.headers.raw_items(), _NOT_FOR_GUESTS):
        is_own_origin = key.lower() == b"origin" and value.lower() == own_origin
        headers.append((key, f"http://{local}".encode() if is_own_origin else value))
    if cookies := [one for one in _cookies(request) if one and not _OUR_COOKIE.match(one)]:
        headers.append((b"Cookie", b"; ".join(cookies)))
    headers += [(b"X-Forwarded-Host", host.encode("latin-1")), (b"X-Forwarded-Proto", names.scheme().encode())]
    if header(request, "upgrade").lower() == "websocket":
        headers += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
    else:
        headers.append((b"Connection", b"close"))
    return h11.Request(method=request.method, target=request.target, headers=headers)


def for_visitor(reply: h11.Response | h11.InformationalResponse, request: h11.Request, port: int) -> Headers:
    """Return the reply's headers without those by which a guest could act beyond its own origin."""
    local = re.compile(rb"\Ahttp://(?:localhost|127\.0\.0\.1):%d(?=[/?#]|\Z)" % port)
    own_origin = f"{names.scheme()}://{header(request, 'host')}".encode("latin-1")
    headers: Headers = []
    for key, value in _end_to_end(reply.headers.raw_items(), _NOT_FROM_GUESTS):
        if key.lower() == b"location":
            value = local.sub(lambda _: own_origin, value)
        elif key.lower() == b"set-cookie":
            if _OUR_COOKIE.match(value):
                continue
            value = _COOKIE_DOMAIN.sub(b"", value).strip()
        headers.append((key, value))
    if reply.status_code == 101:
        return [*headers, (b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
    return [*headers, (b"Connection", b"close")]


def _end_to_end(given: Iterable[tuple[bytes, bytes]], unwanted: re.Pattern[bytes]) -> Headers:
    headers = list(given)
    named = {one.strip().lower() for key, value in headers if key.lower() == b"connection" for one in value.split(b",")}
    dropped = _HOP_BY_HOP | (named - _FRAMING)
    if any(key.lower() == b"transfer-encoding" for key, _ in headers):
        dropped.add(b"content-length")
    return [(key, value) for key, value in headers if key.lower() not in dropped and not unwanted.fullmatch(key)]
