"""Reads a Dockerfile of one stage. What Fumehood does not carry out is refused with its line, never passed over."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from e2b_dockerfile_utils import (
    DockerfileInstruction,
    DockerfileSyntaxError,
    chomp_heredoc_content,
    parse_dockerfile_ast,
    parse_heredoc,
)

from appliance.catalog.recipes.recipe import Recipe
from appliance.errors import Fault, Invalid
from appliance.images.oci_archive import ARCHITECTURE

LARGEST = 256 << 10
FIELD = "dockerfile"

_FLAGS = {"FROM": ("platform",), "RUN": (), "COPY": ("chown", "chmod"), "ENV": (), "ARG": (), "WORKDIR": (), "USER": ()}
_NO_START = "a sandbox runs the commands that it is given, so leave it out"
_NO_MEANING = "it has no meaning in a sandbox, so leave it out"
_INSTEAD = {
    "ADD": "use COPY, or RUN with curl or tar",
    "SHELL": 'name the shell in each RUN, as in RUN ["bash", "-c", "..."]',
    "CMD": _NO_START,
    "ENTRYPOINT": _NO_START,
    "COPY --from": "a build has one stage",
    "RUN --mount": "use COPY for files, and the gateway's secrets for credentials",
    "RUN --network": "the build's profile says what it may reach",
}
_PLATFORM = {
    f"{side}{name}": value
    for side in ("BUILD", "TARGET")
    for name, value in (("PLATFORM", f"linux/{ARCHITECTURE}"), ("OS", "linux"), ("ARCH", ARCHITECTURE))
}


class Dockerfile:
    """A Dockerfile whose form has been checked. `base` is what its FROM names, on the line `base_line`."""

    def __init__(self, text: str, arguments: Mapping[str, str]) -> None:
        if len(text) > LARGEST:
            raise Invalid(faults=[Fault(f"is over the limit of {LARGEST >> 10} KiB", FIELD)])
        try:
            tree = parse_dockerfile_ast(re.sub(r"\r\n?", "\n", text))  # A here-document would keep its CRs.
        except DockerfileSyntaxError as error:
            raise Invalid(faults=[Fault(str(error).partition(": ")[2][:300], FIELD, error.line)]) from None
        except RecursionError:
            raise Invalid(faults=[Fault("has a JSON list that is nested too deeply", FIELD)]) from None
        self._escape, self._given = tree.escape_token, arguments
        self._instructions = tree.instructions
        if faults := list(self._faults()):
            raise Invalid(faults=faults[:50])

        self._start = next(index for index, one in enumerate(tree.instructions) if one.name == "FROM")
        self._before = Recipe({})  # Only FROM sees its arguments, and an ARG that names one again.
        self._before.arguments.update(_PLATFORM)
        for instruction in tree.instructions[: self._start]:
            with _at(instruction):
                self._declare(self._before, instruction)
        with _at(first := tree.instructions[self._start]):
            self.base, self.base_line = self._from(first), first.start_line

    def recipe(self, base: Mapping[str, object], context: str) -> Recipe:
        """Plan the steps on an image with the settings `base`. `context` is the upload that COPY reads, if any."""
        recipe = Recipe(base)
        for instruction in self._instructions[self._start + 1 :]:
            with _at(instruction):
                recipe.begin(f"line {instruction.start_line}", " ".join(instruction.original.split()))
                self._plan(recipe, instruction, context)
        return recipe

    def sources(self, base: Mapping[str, object]) -> list[str]:
        """List the paths and patterns that its COPY instructions name."""
        return [source for step in self.recipe(base, "any").steps for source in step.get("sources", ())]

    def _faults(self) -> Iterator[Fault]:
        stages, declared = 0, set()
        for instruction in self._instructions:
            stages += instruction.name == "FROM"
            if instruction.name == "ARG":
                declared |= {word.partition("=")[0] for word in instruction.args}
            if cause := _refusal(instruction, stages):
                yield Fault(cause, FIELD, instruction.start_line)
        if not self._instructions or all(one.name == "ARG" for one in self._instructions):
            yield Fault("has no FROM", FIELD)
        for name in sorted(self._given.keys() - declared):
            yield Fault(f"the Dockerfile has no ARG {name}", f"build_args.{name}")

    def _from(self, instruction: DockerfileInstruction) -> str:
        words = instruction.args
        if len(words) != 1 and not (len(words) == 3 and words[1].lower() == "as"):
            raise Invalid("FROM takes the name of one image")
        platform = self._flags(self._before, instruction).get("platform", "")
        if platform not in ("", f"linux/{ARCHITECTURE}"):
            raise Invalid(f"FROM asks for {platform[:50]}, and this host runs linux/{ARCHITECTURE}")
        return self._before.expand(words[0], self._escape)

    def _plan(self, recipe: Recipe, instruction: DockerfileInstruction, context: str) -> None:
        def expand(word: str) -> str:
            return recipe.expand(word, self._escape)

        words = instruction.args
        match instruction.name:
            case "RUN":
                recipe.run(words if instruction.json else ["/bin/sh", "-c", _script(instruction)])
            case "COPY":
                if len(words) < 2:
                    raise Invalid("COPY takes a source and a destination")
                if not context:
                    raise Invalid("COPY needs a context, and this build was given none")
                flags, (*sources, destination) = self._flags(recipe, instruction), map(expand, words)
                recipe.copy(context, sources, destination, flags.get("chown") or "root", flags.get("chmod", ""))
            case "ENV":
                recipe.set_env({expand(words[at]): expand(words[at + 1]) for at in range(0, len(words), 3)})
            case "ARG":
                self._declare(recipe, instruction)
            case "WORKDIR":
                recipe.set_workdir(expand(words[0]))
            case "USER":
                recipe.set_user(expand(words[0]))

    def _declare(self, recipe: Recipe, instruction: DockerfileInstruction) -> None:
        for name, has_default, default in (word.partition("=") for word in instruction.args):
            if name in self._given:
                recipe.set_argument(name, self._given[name])
            elif has_default:
                recipe.set_argument(name, recipe.expand(default, self._escape))
            elif name in self._before.arguments:
                recipe.set_argument(name, self._before.arguments[name])

    def _flags(self, recipe: Recipe, instruction: DockerfileInstruction) -> dict[str, str]:
        pairs = (flag[2:].partition("=") for flag in instruction.flags)
        return {name: recipe.expand(value, self._escape) for name, _, value in pairs}


def _refusal(instruction: DockerfileInstruction, stages: int) -> str:
    name = instruction.name
    if name not in _FLAGS:
        return f"{name} is not supported; {_INSTEAD.get(name, _NO_MEANING)}"
    if name == "FROM" and stages > 1:
        return "a second FROM is not supported; build each stage as an image of its own"
    if name != "ARG" and not stages:
        return f"{name} comes before FROM"
    for flag, _, value in (flag.partition("=") for flag in instruction.flags):
        if flag[2:] not in _FLAGS[name]:
            return f"{name} {flag[:50]} is not supported; {_INSTEAD.get(f'{name} {flag}', 'leave it out')}"
        if not value:
            return f"{name} {flag} needs a value, as in {flag}=VALUE"
    if name == "COPY" and instruction.heredocs:
        return "COPY from a here-document is not supported; write RUN cat <<EOF > FILE"
    return "" if instruction.args else f"{name} has nothing after it"


def _script(instruction: DockerfileInstruction) -> str:
    line, documents = instruction.args[0], instruction.heredocs
    if len(documents) == 1 and parse_heredoc(line):  # The here-document is itself the script.
        script = chomp_heredoc_content(documents[0].content) if documents[0].chomp else documents[0].content
        if script.startswith("#!"):
            raise Invalid("a here-document that begins with #! is not supported; write RUN PROGRAM <<EOF")
        return script
    return "\n".join([line, *(document.content + document.name for document in documents)])


@contextmanager
def _at(instruction: DockerfileInstruction) -> Iterator[None]:
    try:
        yield
    except Invalid as error:
        raise Invalid(faults=[Fault(str(error), FIELD, instruction.start_line)]) from None
