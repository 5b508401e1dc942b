"""The site's package mirrors: their fields, the rules that they make, and what a guest gets for them."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from appliance import schemas
from appliance.egress import mirror_clients
from appliance.errors import Fault, Invalid, parse_each
from appliance.policy import parse_rule
from appliance.store.models import Setting

Mirrors = Mapping[str, Mapping[str, Any]]

_WORD = {"type": "string", "pattern": "^[A-Za-z0-9._/+-]{1,100}$", "x-expects": "one word, such as trixie or main"}
_COMMON: dict[str, Any] = {
    "url": {"type": "string", "maxLength": 1000},
    "secret": {**schemas.NAME, "description": "Goes with the `registries` profile; a task need not name it."},
    "allow": schemas.array(schemas.STRING, 100, description="More rules, for a mirror that keeps files elsewhere."),
}
_APT: dict[str, Any] = {
    "suites": schemas.array(_WORD, 20, minItems=1, description="Left out: trixie. A flat repository has `./`."),
    "components": schemas.array(_WORD, 20, minItems=1, description="Left out: main."),
    "signed_by": {
        "type": "string",
        "maxLength": 65536,
        "pattern": r"^\s*-----BEGIN PGP PUBLIC KEY BLOCK-----",
        "x-expects": "an ASCII-armoured public key",
        "description": "The key of a mirror that is not signed by the distribution.",
    },
}
_CHANNEL = {
    "type": "string",
    "maxLength": 100,
    "pattern": "^[A-Za-z0-9_][A-Za-z0-9._-]*(/[A-Za-z0-9_][A-Za-z0-9._-]*)*$",
    "x-expects": "the name of a channel under the mirror's URL, such as conda-forge",
}
_CONDA: dict[str, Any] = {"channels": schemas.array(_CHANNEL, 20, minItems=1, description="Left out: conda-forge.")}
SCHEMA = schemas.record(
    {
        kind: schemas.record(_COMMON | {"apt": _APT, "conda": _CONDA}.get(kind, {}), ["url"])
        for kind in mirror_clients.SETUPS
    }
)
# Where the URL ends in one of these, the files lie beside that folder.
_INDEXES = {"pip": ("/simple", "/+simple"), "cargo": ("/index",)}


def configured() -> Mirrors:
    return Setting.read("mirrors", {})


def normalised(mirrors: Mirrors) -> dict[str, Any]:
    """`mirrors`, which fits SCHEMA, with one spelling of each URL and rule."""
    clean, faults = {}, []
    for kind, mirror in mirrors.items():
        clean[kind] = entry = {field: value for field, value in mirror.items() if field != "allow"}
        try:
            entry["url"] = _url(_without_client_syntax(kind, mirror))
        except Invalid as error:
            faults.append(Fault(str(error), f"{kind}.url"))
        if more := parse_each(_reading, mirror.get("allow", ()), f"{kind}.allow", faults):
            entry["allow"] = more
    if faults:
        raise Invalid(faults=faults)
    return clean


def _reading(text: str) -> str:
    """A rule that names no method would allow uploads too."""
    rule = parse_rule(text)
    if rule.uninspected:
        raise Invalid("a mirror is read over HTTP or HTTPS; put a tcp:// tunnel in a profile")
    return rule.text if rule.methods else f"GET,HEAD {rule.text}"


def _without_client_syntax(kind: str, mirror: Mapping[str, Any]) -> str:
    """The URL, which is often copied from the client's own configuration."""
    text = mirror["url"].strip()
    if kind == "go" and re.search("[,|]", text):
        raise Invalid("must be one URL; leave out `direct` and any other proxy, as a guest reaches only this one")
    if kind == "conda" and "channels" not in mirror and text.rstrip("/").lower().endswith("/conda-forge"):
        raise Invalid("must be the folder above the channels; leave `conda-forge` off its end, or give `channels`")
    return re.sub(r"(?i)^sparse\+", "", text) if kind == "cargo" else text


def _url(text: str) -> str:
    if "@" in text.partition("://")[2].partition("/")[0]:  # Said without quoting it: it has a password in it.
        raise Invalid("a mirror's URL cannot carry a login; name a secret with `auth: basic:USERNAME` instead")
    if not text.lower().startswith(("https://", "http://")) or "*" in text or " " in text:
        raise Invalid("must be the URL of one folder, like https://mirror.corp.example/python/simple/")
    return parse_rule(text).text + "/"


def rules(mirrors: Mirrors) -> list[str]:
    """The allow list of the `registries` profile."""
    found = []
    for kind, mirror in sorted(mirrors.items()):
        folder = mirror["url"].rstrip("/")
        if urlsplit(folder).path.endswith(_INDEXES.get(kind, ())):
            folder = folder.rpartition("/")[0]
        found += [f"GET,HEAD {folder}", *mirror.get("allow", ())]
    return list(dict.fromkeys(found))


def secret_names(mirrors: Mirrors) -> list[str]:
    return sorted({mirror["secret"] for mirror in mirrors.values() if "secret" in mirror})


def guest_env(mirrors: Mirrors) -> dict[str, str]:
    return {name: value for setup in _setups(mirrors) for name, value in setup.env.items()}


def guest_files(mirrors: Mirrors) -> dict[str, str]:
    return {path: text for setup in _setups(mirrors) for path, text in setup.files.items()}


def _setups(mirrors: Mirrors) -> list[mirror_clients.Setup]:
    return [setup(mirrors[kind]) for kind, setup in mirror_clients.SETUPS.items() if kind in mirrors]
