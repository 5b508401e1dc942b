"""The variables and files that point each package manager in a guest at its mirror. None holds a credential."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit
from xml.sax.saxutils import escape

Mirror = Mapping[str, Any]


@dataclass(frozen=True)
class Setup:
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # By path. One that starts with ~/ goes in each home.


def _pip(mirror: Mirror) -> Setup:
    url = mirror["url"]
    plain = f"trusted-host = {urlsplit(url).netloc}\n" if url.startswith("http://") else ""
    return Setup(
        files={
            "/etc/pip.conf": f"[global]\nindex-url = {url}\ndisable-pip-version-check = true\n{plain}",
            "/etc/uv/uv.toml": f"[[index]]\nurl = {json.dumps(url)}\ndefault = true\n",
        }
    )


def _npm(mirror: Mirror) -> Setup:
    """npm has no configuration file with the same place in every image."""
    return Setup(
        env={
            "NPM_CONFIG_REGISTRY": mirror["url"],
            "NPM_CONFIG_AUDIT": "false",  # It is a POST, which every install would have denied and recorded.
            "NPM_CONFIG_UPDATE_NOTIFIER": "false",
        }
    )


def _apt(mirror: Mirror) -> Setup:
    """These two files replace the sources that images come with, which the gateway would deny."""
    return Setup(files={"/etc/apt/sources.list": "", "/etc/apt/sources.list.d/debian.sources": _apt_source(mirror)})


def _apt_source(mirror: Mirror) -> str:
    # For the usual `./`, apt asks for /./InRelease, and the gateway refuses dot segments.
    suites = ["/" if suite == "./" else suite.removeprefix("./") for suite in mirror.get("suites", ["trixie"])]
    lines = ["Types: deb", f"URIs: {mirror['url']}", f"Suites: {' '.join(suites)}"]
    if not suites[0].endswith("/"):
        lines.append(f"Components: {' '.join(mirror.get('components', ['main']))}")
    if "signed_by" in mirror:
        lines += ["Signed-By:", *(f" {line.strip() or '.'}" for line in mirror["signed_by"].strip().splitlines())]
    return "\n".join(lines) + "\n"


_MAVEN_SETTINGS = """\
<settings>
  <mirrors>
    <mirror>
      <id>fumehood</id>
      <mirrorOf>external:*</mirrorOf>
      <url>%s</url>
    </mirror>
  </mirrors>
</settings>
"""
_GRADLE_INIT = """\
def mirror = new URI('%s')
def redirect = { repositories ->
    repositories.withType(MavenArtifactRepository).all { repository ->
        if (repository.url?.scheme in ['http', 'https'] && !(repository.url.host in ['localhost', '127.0.0.1'])) {
            repository.url = mirror
            repository.allowInsecureProtocol = mirror.scheme == 'http'
        }
    }
}
beforeSettings { settings ->
    redirect(settings.buildscript.repositories)
    redirect(settings.pluginManagement.repositories)
    if (settings.hasProperty('dependencyResolutionManagement')) {
        redirect(settings.dependencyResolutionManagement.repositories)
    }
}
beforeProject { project ->
    redirect(project.buildscript.repositories)
    redirect(project.repositories)
}
"""


def _maven(mirror: Mirror) -> Setup:
    """`mvn` sources /etc/mavenrc wherever it is installed, whereas MAVEN_ARGS needs Maven 3.9."""
    url, settings = mirror["url"], "/etc/fumehood/maven-settings.xml"
    return Setup(
        files={
            settings: _MAVEN_SETTINGS % escape(url),
            "/etc/mavenrc": f'set -- "$@" --global-settings {settings}\n',
            "~/.gradle/init.d/fumehood.gradle": _GRADLE_INIT % url.replace("\\", "%5C").replace("'", "\\'"),
        }
    )


def _go(mirror: Mirror) -> Setup:
    """The public checksum database is out of reach unless the mirror relays it, and it knows no private module."""
    return Setup(env={"GOPROXY": mirror["url"].rstrip("/"), "GOSUMDB": "off"})


def _cargo(mirror: Mirror) -> Setup:
    """Cargo reads .cargo/config.toml in every folder above its own, so this one holds for any user and CARGO_HOME."""
    lines = [
        "[source.crates-io]",
        'replace-with = "fumehood"',
        "[registries.fumehood]",
        f"index = {json.dumps('sparse+' + mirror['url'])}",
    ]
    if "secret" in mirror:  # Cargo insists on a token where the index says `auth-required`.
        lines += ['credential-provider = "cargo:token"', 'token = "placeholder"']
    return Setup(files={"/.cargo/config.toml": "\n".join(lines) + "\n"})


def _conda(mirror: Mirror) -> Setup:
    url, channels = mirror["url"], mirror.get("channels", ["conda-forge"])
    settings = {
        "channel_alias": url.rstrip("/"),
        "channels": channels,
        "default_channels": [url + channel for channel in channels],
        "notify_outdated_conda": False,
    }
    return Setup(files={"/etc/conda/.condarc": "".join(f"{key}: {json.dumps(one)}\n" for key, one in settings.items())})


def _huggingface(mirror: Mirror) -> Setup:
    return Setup(
        env={
            "HF_ENDPOINT": mirror["url"].rstrip("/"),
            "HF_HUB_DISABLE_XET": "1",  # Xet fetches files from hosts of its own, past the mirror.
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
        }
    )


SETUPS: dict[str, Callable[[Mirror], Setup]] = {
    "pip": _pip,
    "npm": _npm,
    "apt": _apt,
    "maven": _maven,
    "go": _go,
    "cargo": _cargo,
    "conda": _conda,
    "huggingface": _huggingface,
}
