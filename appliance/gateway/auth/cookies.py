"""`session: true`: one sandbox's cookies for one secret."""

from email.message import Message
from http.cookiejar import CookieJar
from types import SimpleNamespace
from urllib.parse import unquote_to_bytes
from urllib.request import Request as UrlRequest

from appliance.gateway.protocol.heads import ResponseHead
from appliance.policy import Request
from appliance.policy.hosts import authority

MOST_COOKIES = 50  # for one host
MOST_BYTES = 4096  # of one Set-Cookie header
SHORTEST_MASKED = 12  # Shorter values are settings such as a language, and masking those would corrupt pages.

_MOST_HOSTS = 32
_MOST_MASKED = 4 * MOST_COOKIES


class Session:
    """Each host and port has a jar of its own, so a cookie's Domain never takes it to another."""

    def __init__(self) -> None:
        self._jars: dict[tuple[str, int], CookieJar] = {}
        self._masked: dict[tuple[str, int], dict[bytes, None]] = {}  # The latest are last.

    def added_to(self, lines: tuple[bytes, ...], request: Request) -> tuple[bytes, ...]:
        """Return a secret's header lines with the cookies for this request. The secret may be a cookie itself."""
        if jar := self._jars.get((request.host, request.port)):
            jar.add_cookie_header(asked := _for_jar(request))
            if cookies := asked.get_header("Cookie", "").encode("latin-1"):
                own = bool(lines) and lines[0].lower().startswith(b"cookie:")
                return (lines[0] + b"; " + cookies,) if own else (*lines, b"Cookie: " + cookies)
        return lines

    def values(self, host: str, port: int) -> list[bytes]:
        """Return what must be masked in replies from there: the cookies that it has, and those that it had lately."""
        return list(self._masked.get((host, port), ()))

    def take(self, request: Request, reply: ResponseHead) -> None:
        if b"set-cookie" not in reply.values:
            return
        place, headers = (request.host, request.port), Message()
        lines = [line for key, line in reply.lines if key == b"set-cookie" and len(line) <= MOST_BYTES]
        for line in lines[:MOST_COOKIES]:
            headers["Set-Cookie"] = line.partition(b":")[2].strip().decode("latin-1")
        if place not in self._jars and len(self._jars) >= _MOST_HOSTS:
            oldest = next(iter(self._jars))
            del self._jars[oldest], self._masked[oldest]
        jar, masked = self._jars.setdefault(place, CookieJar()), self._masked.setdefault(place, {})
        jar.extract_cookies(SimpleNamespace(info=lambda: headers), _for_jar(request))  # type: ignore[arg-type]

        for cookie in jar:
            value = (cookie.value or "").strip('"').encode("latin-1")
            for form in (value, unquote_to_bytes(value)):
                if len(form) >= SHORTEST_MASKED and form.decode("latin-1").isprintable():
                    masked[form] = masked.pop(form, None)
        for form in list(masked)[:-_MOST_MASKED]:
            del masked[form]
        for cookie in list(jar)[MOST_COOKIES:]:
            jar.clear(cookie.domain, cookie.path, cookie.name)


def _for_jar(request: Request) -> UrlRequest:
    return UrlRequest(f"{request.scheme}://{authority(request.host, request.port, request.scheme)}{request.path}")
