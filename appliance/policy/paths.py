"""The normal form of a path, and the ways in which servers may read an unclear one."""

import re
import string
from urllib.parse import quote, unquote

Segments = tuple[str, ...]

_UNRESERVED = frozenset(string.ascii_letters + string.digits + "-._~")
_TO_REWRITE = re.compile(r"%([0-9A-Fa-f]{2})|[^A-Za-z0-9\-._~!$&'()*+,;=:@/]")
_PLAIN = re.compile(r"(?:/[A-Za-z0-9\-_~@+=:,][A-Za-z0-9\-._~@+=:,]*)*/?")
# A backslash, NUL, or an overlong UTF-8 form, which lax decoders turn into "." or "/".
_REFUSED = re.compile(r"%5C|%00|%C[01]|%E0%[89]|%F0%8")
_DOT_SEGMENT = re.compile(r"/\.\.?(?:%20|%09)*(?:/|$)")
_PARAMETERS = re.compile(r"(?:;|%3B)[^/]*")
_SLASHES = re.compile(r"//+")


def escape(text: str | bytes) -> str:
    """Percent-encodes all that is not visible ASCII, and leaves the rest as it is."""
    raw = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    return quote(raw, safe=string.punctuation)


def normalise(path: str) -> str:
    """Unreserved escapes decoded once; other escapes in upper case; all that needs an escape escaped."""
    return _TO_REWRITE.sub(_rewrite, path)


def segments(path: str) -> Segments:
    """`/team/app` and `/team/app/` are both ("team", "app")."""
    return tuple(path.removesuffix("/").split("/")[1:])


def fold(parts: Segments) -> Segments:
    """The looser form in which denies compare paths: no case, and no escapes."""
    return tuple([(unquote(part) if "%" in part else part).casefold() for part in parts])


def readings(path: str) -> list[Segments] | None:
    """Each way in which a server may split `path`, the literal one first. None if it could lead anywhere."""
    if _PLAIN.fullmatch(path):
        return [segments(path)]
    found = [normalise(path)]
    if _REFUSED.search(found[0]):
        return None
    # The list grows while it is walked, until the three rewrites in any order give nothing new.
    for text in found:
        if _DOT_SEGMENT.search(text):
            return None
        rewrites = text.replace("%2F", "/"), _PARAMETERS.sub("", text), _SLASHES.sub("/", text)
        found += [other for other in dict.fromkeys(rewrites) if other not in found]
    return [segments(text) for text in found]


def _rewrite(match: re.Match[str]) -> str:
    if match[1] is None:
        return quote(match[0].encode(errors="surrogatepass"), safe="")
    char = chr(int(match[1], 16))
    return char if char in _UNRESERVED else match[0].upper()
