"""Plans a pull from a registry. A program in a sandbox fetches the image, since only the gateway can add a secret."""

import re
from importlib import resources
from typing import Any

from appliance.catalog import image_jobs
from appliance.errors import Fault, Invalid
from appliance.images.oci_archive import ARCHITECTURE

PROGRAM = "/root/pull.py"
ARCHIVE = "/root/image.tar"
REFERENCE = {
    "type": "string",
    "maxLength": 500,
    "description": "`HOST[:PORT]/REPOSITORY[:TAG][@DIGEST]`. Begin it with `http://` for a registry without TLS.",
}

_FORM = re.compile(
    r"(?:(?P<scheme>docker|https?)://)?"
    r"(?P<host>[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+(?::[0-9]{1,5})?|[A-Za-z0-9-]+:[0-9]{1,5})/"
    r"(?P<repository>[a-z0-9]+(?:(?:[./]|__?|-+)[a-z0-9]+)*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)


def recipe(reference: str) -> dict[str, Any]:
    if not (parts := _FORM.fullmatch(reference.strip())):
        cause = "must be like registry.corp.example/team/tools:1.4, with the registry's host and a lower-case path"
        raise Invalid(faults=[Fault(cause, "reference")])
    host, repository, tag, digest = parts["host"].lower(), parts["repository"], parts["tag"], parts["digest"]
    tag = tag or (None if digest else "latest")
    name = f"{host}/{repository}{f':{tag}' if tag else ''}{f'@{digest}' if digest else ''}"
    url = f"{'http' if parts['scheme'] == 'http' else 'https'}://{host}/v2/{repository}/"
    arguments = [url, digest or tag, ARCHITECTURE, str(image_jobs.limit()), ARCHIVE]
    step = {"action": "pull", "place": "", "text": f"Pull {name}", "arguments": arguments}
    return {"steps": [step], "settings": {}, "reference": name, "archive": ARCHIVE}


def program() -> bytes:
    return resources.files("appliance.images").joinpath("pull_program.py").read_bytes()
