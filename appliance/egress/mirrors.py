"""The site's package mirrors: the rules that they make, and how they are set up in a guest."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from appliance import schemas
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
SCHEMA = schemas.record(
    {
        "pip": schemas.record(_COMMON, ["url"]),
        "npm": schemas.record(_COMMON, ["url"]),
        "apt": schemas.record(_COMMON | _APT, ["url"]),
    }
)


def configured() -> Mirrors:
    return Setting.read("mirrors", {})


def normalised(mirrors: Mirrors) -> dict[str, Any]:
    """`mirrors`, which fits SCHEMA, with one spelling of each URL and rule."""
    clean, faults = {}, []
    for kind, mirror in mirrors.items():
        clean[kind] = entry = {field: value for field, value in mirror.items() if field != "allow"}
        try:
            entry["url"] = _url(mirror["url"].strip())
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
        if kind == "pip" and urlsplit(folder).path.endswith(("/simple", "/+simple")):
            folder = folder.rpartition("/")[0]  # The files lie beside the index.
        found += [f"GET,HEAD {folder}", *mirror.get("allow", ())]
    return list(dict.fromkeys(found))


def secret_names(mirrors: Mirrors) -> list[str]:
    return sorted({mirror["secret"] for mirror in mirrors.values() if "secret" in mirror})


def guest_env(mirrors: Mirrors) -> dict[str, str]:
    """npm has no configuration file with the same place in every image."""
    if "npm" not in mirrors:
        return {}
    return {
        "NPM_CONFIG_REGISTRY": mirrors["npm"]["url"],
        "NPM_CONFIG_AUDIT": "false",  # It is a POST, which every install would have denied and recorded.
        "NPM_CONFIG_UPDATE_NOTIFIER": "false",
    }


def guest_files(mirrors: Mirrors) -> dict[str, str]:
    files = {}
    if "pip" in mirrors:
        url = mirrors["pip"]["url"]
        plain = f"trusted-host = {urlsplit(url).netloc}\n" if url.startswith("http://") else ""
        files["/etc/pip.conf"] = f"[global]\nindex-url = {url}\ndisable-pip-version-check = true\n{plain}"
        files["/etc/uv/uv.toml"] = f"[[index]]\nurl = {json.dumps(url)}\ndefault = true\n"
    if "apt" in mirrors:
        # These two replace the sources that images come with, which the gateway would deny.
        files["/etc/apt/sources.list"] = ""
        files["/etc/apt/sources.list.d/debian.sources"] = _apt_source(mirrors["apt"])
    return files


def _apt_source(mirror: Mapping[str, Any]) -> str:
    # For the usual `./`, apt asks for /./InRelease, and the gateway refuses dot segments.
    suites = ["/" if suite == "./" else suite.removeprefix("./") for suite in mirror.get("suites", ["trixie"])]
    lines = ["Types: deb", f"URIs: {mirror['url']}", f"Suites: {' '.join(suites)}"]
    if not suites[0].endswith("/"):
        lines.append(f"Components: {' '.join(mirror.get('components', ['main']))}")
    if "signed_by" in mirror:
        lines += ["Signed-By:", *(f" {line.strip() or '.'}" for line in mirror["signed_by"].strip().splitlines())]
    return "\n".join(lines) + "\n"
