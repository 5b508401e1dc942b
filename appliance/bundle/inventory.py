"""Lists what a bundle is made of: a CycloneDX document for scanners, and licence notices for people."""

import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from email.parser import BytesParser
from pathlib import Path
from typing import Any
from urllib.parse import quote

from appliance.bundle.manifest import sha256

LICENCE_FILE = re.compile(r"\.dist-info/(licenses/.*[^/]|(LICEN[CS]E|COPYING|NOTICE)[^/]*)$", re.IGNORECASE)
DEBIAN = "13"
# Scanners choose the advisories to match by this component, and without it pass over Debian's packages.
OPERATING_SYSTEM = {
    "type": "operating-system",
    "bom-ref": "debian",
    "name": "debian",
    "version": DEBIAN,
    "swid": {"tagId": "debian", "name": "debian", "version": DEBIAN},
}


@dataclass(frozen=True)
class Component:
    place: str  # Where in the bundle it is.
    name: str
    version: str
    purl: str = ""
    sha256: str = ""
    licence: str = ""
    notice: str = ""
    source: tuple[str, str] | None = None  # The name and version of a Debian package's source, which advisories name.


def of_wheel(wheel: Path, place: str) -> Component:
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = next(name for name in names if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
        fields = BytesParser().parsebytes(archive.read(metadata), headersonly=True)
        texts = [archive.read(name).decode(errors="replace") for name in names if LICENCE_FILE.search(name)]
    classes = [line.split(" :: ")[-1] for line in fields.get_all("Classifier", []) if line.startswith("License ::")]
    licence = fields["License-Expression"] or ", ".join(classes) or str(fields["License"] or "").partition("\n")[0]
    name, version = re.sub(r"[-_.]+", "-", fields["Name"]).lower(), fields["Version"]
    # Fumehood is in no registry, where a scanner would find a stranger's package of that name.
    purl = "" if name == "fumehood" else f"pkg:pypi/{name}@{version}"
    return Component(place, name, version, purl, sha256(wheel), licence, "\n".join(texts))


def of_debian(packages: Iterable[dict[str, str]], place: str) -> Iterator[Component]:
    for package in packages:
        name, version = package["name"], package["version"]
        source = (package["source"], package["source_version"])
        upstream = source[0] if source[1] == version else "@".join(source)
        qualifiers = f"arch={package['architecture']}&distro=debian-{DEBIAN}&upstream={quote(upstream)}"
        purl = f"pkg:deb/debian/{quote(name)}@{quote(version, safe=':')}?{qualifiers}"
        notice = f"See /usr/share/doc/{name}/copyright in it. Debian publishes its source as {package['source']}."
        yield Component(place, name, version, purl, notice=notice, source=source)


def sbom(components: Iterable[Component], version: str, built: datetime) -> str:
    def entry(component: Component) -> dict[str, Any]:
        properties = {"fumehood:place": component.place}
        if component.source:  # Trivy does not read it from the purl, as Grype does.
            properties["aquasecurity:trivy:SrcName"], properties["aquasecurity:trivy:SrcVersion"] = component.source
        fields = {
            "type": "library",
            "bom-ref": f"{component.place}:{component.name}",
            "name": component.name,
            "version": component.version,
            "purl": component.purl,
            "hashes": component.sha256 and [{"alg": "SHA-256", "content": component.sha256}],
            "licenses": component.licence and [{"license": {"name": component.licence}}],
            "properties": [{"name": name, "value": value} for name, value in properties.items()],
        }
        return {name: value for name, value in fields.items() if value}

    product = {"type": "application", "name": "fumehood", "version": version}
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {"timestamp": built.isoformat(timespec="seconds"), "component": product},
        "components": [*(entry(component) for component in components), OPERATING_SYSTEM],
    }
    return json.dumps(document, indent=1) + "\n"


def notices(components: Iterable[Component]) -> str:
    parts = ["This bundle holds the following works, each under its own licence.\n"]
    for component in components:
        title = " ".join(filter(None, [component.name, component.version, f"({component.place})"]))
        parts.append("\n".join(filter(None, [f"== {title}", component.licence, component.notice.strip()])) + "\n")
    return "\n".join(parts)
