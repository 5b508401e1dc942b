"""A recipe: the steps that a build's sandbox takes, with every variable expanded, and the settings of the result.

A step is a JSON object. Each has `place` (how an error names it), `text` (how the log does) and `action`:

| action | fields |
|---|---|
| `run` | `argv`, `env`, `cwd`, `user` |
| `copy` | `upload`, `sources`, `destination`, `owner`, `mode` |
| `mkdir` | `path`, `user` |
| `set` | None. It only changed what later steps get. |
"""

import json
import posixpath
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

from e2b_dockerfile_utils import ShellLex

from appliance import schemas
from appliance.errors import Invalid

MOST_STEPS = 200
LARGEST_RECIPE = 1 << 20
LARGEST_TEXT = 131071  # What Linux allows for one argument or variable.
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# The lexer turns these into regular expressions, which could take any time to match.
_PATTERN_EXPANSION = re.compile(r"\$\{(\w*|[^\w{}])[/#%]")


class _Variables(ChainMap[str, str]):
    """Counts what is looked up, so that a few lines cannot expand into gigabytes."""

    looked_up = 0

    def get(self, key: str, default: Any = None) -> Any:
        value = super().get(key, default)
        self.looked_up += len(value or "")
        if self.looked_up > LARGEST_RECIPE:
            raise Invalid(f"the variables expand to more than {LARGEST_RECIPE >> 20} MiB in all")
        return value


class Recipe:
    """Collects steps. `user` and `workdir` are those of the next step, and `base` is the first image's settings."""

    def __init__(self, base: Mapping[str, Any], user: str = "root", workdir: str = "/") -> None:
        self.steps: list[dict[str, Any]] = []
        self.settings: dict[str, Any] = {"user": "", "workdir": "", **base, "env": dict(base.get("env", {}))}
        self.user, self.workdir = base.get("user") or user, base.get("workdir") or workdir
        self.arguments: dict[str, str] = {}
        self.fallbacks = {"PATH": DEFAULT_PATH}
        self._own_env: dict[str, str] = {}
        self._variables = _Variables(self.settings["env"], self.arguments, self.fallbacks)
        self._size = 0

    def begin(self, place: str, text: str) -> None:
        """Start a step. It does nothing in the sandbox until one of the other methods gives it an action."""
        if len(self.steps) == MOST_STEPS:
            raise Invalid(f"a build is limited to {MOST_STEPS} steps")
        self.steps.append({"place": place, "text": text[:300], "action": "set"})

    def expand(self, word: str, escape: str = "\\", quotes: bool = True) -> str:
        """Remove a word's quotes and escapes, and put in the variables that are set at this step."""
        if found := _PATTERN_EXPANSION.search(word):
            raise Invalid(f"{found[0][:100]}...}} is not supported outside RUN; $A, ${{A:-b}} and ${{A:+b}} are")
        lexer = ShellLex(escape, env=self._variables, skip_unset_env=False, skip_process_quotes=not quotes)
        try:
            return lexer.process_word(word)
        except ValueError as error:
            raise Invalid(str(error)[-300:]) from None

    def run(self, argv: Sequence[str], user: str = "") -> None:
        for word in argv:
            _check(word)
        env = {name: value for name, value in self.arguments.items() if name not in self.settings["env"]}
        self._act("run", argv=list(argv), env=env | self._own_env, cwd=self.workdir, user=user or self.user)

    def copy(self, upload: str, sources: Sequence[str], destination: str, owner: str, mode: str) -> None:
        if mode and not re.fullmatch("0?[0-7]{3,4}", mode):
            raise Invalid(f'the mode "{mode[:50]}" is not in octal, such as 755')
        names = [posixpath.normpath(_check(source).lstrip("/")) for source in sources]
        if outside := [name for name in names if name.partition("/")[0] == ".."]:
            raise Invalid(f"{outside[0][:200]} is outside the context")
        is_folder = posixpath.basename(destination) in ("", ".", "..")
        self._act(
            "copy",
            upload=upload,
            sources=names,
            destination=self._absolute(destination) + "/" * is_folder,
            owner=f"{owner}:{owner}" if owner.isdigit() else _check(owner),
            mode=int(mode, 8) if mode else None,
        )

    def set_env(self, variables: Mapping[str, str]) -> None:
        for name, value in variables.items():
            self.settings["env"][name] = self._own_env[name] = self._variable(name, value)

    def set_argument(self, name: str, value: str) -> None:
        self.arguments[name] = self._variable(name, value)

    def set_workdir(self, path: str) -> None:
        self.settings["workdir"] = self.workdir = self._absolute(path)
        self._act("mkdir", path=self.workdir, user=self.user)

    def set_user(self, user: str) -> None:
        if not re.fullmatch(r"[^\s:]{1,64}(:[^\s:]{1,64})?", _check(user)):
            raise Invalid(f'"{user[:100]}" is not a user; write NAME, UID, NAME:GROUP or UID:GID')
        self.settings["user"] = self.user = user

    def document(self) -> dict[str, Any]:
        return {"steps": self.steps, "settings": self.settings}

    def _absolute(self, path: str) -> str:
        if not _check(path):
            raise Invalid("a path is empty")
        return "/" + posixpath.normpath(posixpath.join(self.workdir, path)).lstrip("/")

    def _variable(self, name: str, value: str) -> str:
        if not re.fullmatch(schemas.VARIABLE["pattern"], name):
            raise Invalid(f'"{name[:100]}" is not {schemas.VARIABLE["x-expects"]}')
        self._count(len(_check(f"{name}={value}")))
        return value

    def _act(self, action: str, **fields: Any) -> None:
        self._count(len(json.dumps(fields)))
        self.steps[-1].update(action=action, **fields)

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > LARGEST_RECIPE:
            raise Invalid(f"the steps, each with its variables, are over the limit of {LARGEST_RECIPE >> 20} MiB")


def _check(text: str) -> str:
    schemas.check_storable(text)
    if len(text.encode()) > LARGEST_TEXT:
        raise Invalid("a command, a path or a variable is limited to 128 KiB")
    return text
