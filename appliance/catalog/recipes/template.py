"""Reads the steps of an E2B template. They differ from a Dockerfile's in their shell, their user and their quoting."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from appliance.catalog.recipes.recipe import Recipe
from appliance.errors import Fault, Invalid

_ARGUMENTS = {"RUN": (1, 2), "COPY": (2, 4), "ENV": (2, 512), "WORKDIR": (1, 1), "USER": (1, 1)}


def recipe(base: Mapping[str, Any], steps: Sequence[Mapping[str, Any]], uploads: Mapping[str, str]) -> Recipe:
    """Plan the steps on an image with the settings `base`. `uploads` gives the upload for each `filesHash`."""
    planned = Recipe(base, user="user", workdir="/home/user")
    for number, step in enumerate(steps, 1):
        kind, words = step["type"].upper(), step.get("args", [])
        try:
            # The values of variables stay out of the log, since a program may have taken them from its secrets.
            planned.begin(f"step {number}", " ".join([kind, *filter(None, words[::2] if kind == "ENV" else words)]))
            _plan(planned, kind, words, uploads.get(step.get("filesHash", ""), ""))
        except Invalid as error:
            raise Invalid(faults=[Fault(str(error), f"step {number}")]) from None
    return planned


def _plan(planned: Recipe, kind: str, words: Sequence[str], upload: str) -> None:
    def expand(word: str) -> str:
        """The SDK has removed the quotes already. A backslash is itself, unless it stands before a dollar sign."""
        return planned.expand(re.sub(r"\\(?!\$)", r"\\\\", word), quotes=False)

    if kind not in _ARGUMENTS:
        raise Invalid(f"{kind[:50]} is not supported")
    least, most = _ARGUMENTS[kind]
    if not least <= len(words) <= most or (kind == "ENV" and len(words) % 2):
        raise Invalid(f"{kind} cannot have {len(words)} arguments")
    first, second, third, fourth = [*words, "", "", ""][:4]
    planned.fallbacks["HOME"] = "/root" if planned.user == "root" else f"/home/{planned.user}"
    match kind:
        case "RUN":
            planned.run(["/bin/bash", "-l", "-c", first], user=second)
        case "COPY":
            if not upload:
                raise Invalid(f"the files of COPY {first[:200]} were not uploaded")
            planned.copy(upload, [first], expand(second), expand(third) or planned.user, fourth)
        case "ENV":
            planned.set_env({name: expand(value) for name, value in zip(words[::2], words[1::2], strict=True)})
        case "WORKDIR":
            planned.set_workdir(expand(first))
        case "USER":
            planned.set_user(expand(first))
