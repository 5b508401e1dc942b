"""How each language's kernel is started, and how a request is written for it."""

import json
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..wire import Document

_PROGRAMS = Path(__file__).parents[2] / "kernels"


class Language(NamedTuple):
    """`argv` runs the program in the variable FUMEHOOD_KERNEL, so an image needs none of our files."""

    argv: list[str]
    program: str
    encode: Callable[[Document], bytes]


def _as_json(request: Document) -> bytes:
    return json.dumps(request).encode() + b"\n"


def _as_shell(request: Document) -> bytes:
    changed = request["changed_env"].items()
    steps = [f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}" for name, value in changed]
    steps += ["RANDOM=$SRANDOM"] if request["reseed"] else []
    own = "".join(f"{name}={shlex.quote(value)} " for name, value in request["env"].items())
    # A file that is sourced shares the shell's variables, and neither it nor its programs can read the channel.
    source = f"{own}builtin source /dev/fd/9 9<<<{shlex.quote(request['code'])} </dev/null"
    return os.fsencode("; ".join([*steps, "_fumehood_begin", source]) + "\n")


# Bash says at its start that it has no terminal, so its standard error is held back until then.
_BASH = """PROMPT_COMMAND='eval "$FUMEHOOD_KERNEL"' exec bash --norc --noediting -i 3>&2 2>/dev/null"""

LANGUAGES = {
    "python": Language(
        ["python3", "-c", "import os; exec(os.environ.pop('FUMEHOOD_KERNEL'), {'__name__': '__main__'})"],
        (_PROGRAMS / "python.py").read_text(),
        _as_json,
    ),
    "javascript": Language(
        ["sh", "-c", "exec node -e 'eval(process.env.FUMEHOOD_KERNEL)' 3<&0 </dev/null"],
        (_PROGRAMS / "javascript.js").read_text(),
        _as_json,
    ),
    "bash": Language(["sh", "-c", _BASH], (_PROGRAMS / "bash.sh").read_text(), _as_shell),
}
