"""Reads a YAML file as people and their editors save it, and remembers the line of every field.

The schema, not YAML, says what type a scalar has. So `"4"` is a number where one is expected, while `no`, `1.10` and
`22:22` stay the text that was typed.
"""

import json
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import yaml

from appliance import schemas
from appliance.errors import Fault, Invalid, Problem, TooLarge

LARGEST = 4 * 2**20
MOST_VALUES = 200_000

Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WHOLE = re.compile(r"[-+]?[0-9]{1,20}(?:_[0-9]{3}){0,6}(?:\.0)?")
_AFTER_KEY = re.compile(r" *+(?:[\w.@-]++:|-)?(.)")
_CURLY_QUOTES = ("\u201c", "\u201d", "\u2018", "\u2019", "\u201e")
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")


@dataclass(frozen=True)
class Source:
    document: dict[str, Any]
    lines: dict[str, int]

    def locate(self, problem: Problem) -> Problem:
        return type(problem)(faults=self.with_lines(problem.faults))

    def with_lines(self, faults: Iterable[Fault]) -> list[Fault]:
        """Sort the faults in the file's order, each at the line of its field or of the nearest one around it."""
        located = []
        for fault in faults:
            field = fault.field
            while field and field not in self.lines:
                field = field[: max(field.rfind("."), field.rfind("["), 0)]
            located.append(replace(fault, line=fault.line or (self.lines.get(field) if fault.field else None)))
        return sorted(located, key=lambda fault: fault.line or 0)


def read(data: bytes, schema: schemas.Schema) -> Source:
    """Return the file's content, shaped for `schema` but not yet validated by it."""
    if len(data) > LARGEST:
        raise TooLarge(f"a site file is limited to {LARGEST >> 20} MiB")
    text = _decode(data)
    try:
        _survey(text)
        root = yaml.compose(text, Loader)
    except yaml.MarkedYAMLError as error:
        raise Invalid(faults=[_syntax_fault(error, text.split("\n"))]) from None
    except (yaml.YAMLError, ValueError):
        raise Invalid("the file is not valid YAML") from None
    if root is None or _is_null(root):
        raise Invalid("the file is empty, or has only comments; the least it can hold is `version: 1`")
    if not isinstance(root, yaml.MappingNode):
        _refuse("the file must be a mapping of sections, such as `profiles:` and `roles:`", root)
    walk = _Walk()
    return Source(walk.value(root, schema, "", 0), walk.lines)


def _decode(data: bytes) -> str:
    encoding = json.detect_encoding(data)  # By the byte-order mark, or by where the zero bytes are.
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Invalid(faults=[Fault("the file is not UTF-8 or UTF-16 text; save it as UTF-8", line=line)]) from None
    text = re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff").rstrip("\x1a"))
    if found := _CONTROL.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise Invalid(faults=[Fault(f"there is {_named(found[0])}; remove it", line=line)])
    return re.sub(r"(?m)^[ \t]+$", lambda blank: blank[0].replace("\t", ""), text)


def _survey(text: str) -> None:
    """Check the depth on the stream of events first, because composing the document recurses in C."""
    depth = documents = 0
    for count, event in enumerate(yaml.parse(text, Loader)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        documents += isinstance(event, yaml.DocumentStartEvent)
        if depth > schemas.DEEPEST:
            _refuse(f"the file is nested more than {schemas.DEEPEST} levels deep", event)
        if documents > 1:
            _refuse("a second document starts here; keep all sections in one, without `---` between them", event)
        if count > MOST_VALUES:
            _refuse(f"a site file is limited to {MOST_VALUES:,} values", event)
        if (tag := getattr(event, "tag", None)) and not re.fullmatch(r"tag:yaml.org,2002:(str|int|bool|map|seq)", tag):
            _refuse("YAML tags are not supported; put quotes around a value that starts with !", event)


def _syntax_fault(error: yaml.MarkedYAMLError, lines: list[str]) -> Fault:
    """Describe a syntax error without quoting the file, in case a secret was pasted into it."""
    marks = [mark for mark in (error.problem_mark, error.context_mark) if mark]
    numbers = [min(mark.line, len(lines) - 1) for mark in marks] or [0]
    # The parser may notice only a line later that the indentation was off.
    for number in (*numbers, max(numbers[0] - 1, 0)):
        code = lines[number].partition(" #")[0]
        indentation = code[: len(code) - len(code.lstrip())]
        if code.lstrip().startswith("#") and not indentation.strip(" "):
            continue
        if "\t" in indentation or ("\t" in code and "token" in str(error.problem)):
            return Fault("there is a tab; YAML is indented with spaces", line=number + 1)
        if odd := _invisible(code):
            return Fault(_unwanted(odd), line=number + 1)
    # With a no-break space after its colon, a line is mere text, and the parser objects only at the next key.
    for number, line in enumerate(lines[: numbers[0]]):
        if (found := _AFTER_KEY.match(line)) and (odd := _invisible(found[1])):
            return Fault(_unwanted(odd), line=number + 1)
    if lines[numbers[0]].startswith("```"):
        return Fault("there is a Markdown code fence; remove the lines with ```", line=numbers[0] + 1)
    if "alias" in f"{error.context} {error.problem}":
        return Fault('a value that starts with * needs quotes, like "*.corp.example"', line=numbers[0] + 1)
    started = f" ({error.context}, from line {numbers[-1] + 1})" if error.context and len(set(numbers)) > 1 else ""
    return Fault(f"not valid YAML: {error.problem}{started}", line=numbers[0] + 1)


class _Walk:
    def __init__(self) -> None:
        self.lines: dict[str, int] = {}
        self.values = 0

    def value(self, node: yaml.Node, schema: schemas.Schema, field: str, depth: int) -> Any:
        self.spend(node, depth)
        self.lines.setdefault(field, node.start_mark.line + 1)
        wanted = schema.get("type")
        wanted = wanted[0] if isinstance(wanted, list) else wanted
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node, schema, field, depth)
        if isinstance(node, yaml.SequenceNode):
            items = enumerate(node.value)
            return [self.value(item, schema.get("items", {}), f"{field}[{n}]", depth + 1) for n, item in items]
        if _is_null(node):
            return {"object": {}, "array": [], "string": ""}.get(str(wanted))
        if not field.endswith(".description"):
            _check_plain(node, field)
        text = node.value
        if wanted == "array":
            return [line for line in text.split("\n") if line.strip()]
        if wanted == "integer" and _WHOLE.fullmatch(text.strip()):
            return int(text.strip().removesuffix(".0"))
        return _BOOLEANS.get(text.lower(), text) if wanted == "boolean" else text

    def mapping(self, node: yaml.MappingNode, schema: schemas.Schema, field: str, depth: int) -> dict[str, Any]:
        found = {}
        for key, (key_node, child) in self.pairs(node, field, depth).items():
            inner = schemas.place(field, key)
            self.lines[inner] = key_node.start_mark.line + 1
            known = schema.get("properties", {}).get(key)
            if not (known and _is_null(child)):  # A field with nothing after its colon is left out.
                found[key] = self.value(child, known or schema.get("additionalProperties") or {}, inner, depth + 1)
        return found

    def pairs(self, node: yaml.MappingNode, field: str, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, child in node.value:
            self.spend(key, depth)
            if not isinstance(key, yaml.ScalarNode):
                _refuse("a key must be a name; put quotes around a value that starts with { or [", key, field)
            _check_plain(key, field)
            if key.value in own:
                first = own[key.value][0].start_mark.line + 1
                _refuse(f"duplicate key; it is also on line {first}", key, schemas.place(field, key.value))
            own[key.value] = (key, child)
        if "<<" not in own:
            return own
        key, merged = own.pop("<<")
        for other in merged.value if isinstance(merged, yaml.SequenceNode) else [merged]:
            self.spend(other, depth)
            if not isinstance(other, yaml.MappingNode):
                _refuse("<< takes a mapping, or a list of them", key, field)
            for name, pair in self.pairs(other, field, depth + 1).items():
                own.setdefault(name, pair)
        return own

    def spend(self, node: yaml.Node, depth: int) -> None:
        """Count against the limit on the document's size, since aliases can expand a small file without end."""
        self.values += 1 + (len(node.value) // 64 if isinstance(node, yaml.ScalarNode) else 0)
        if self.values > MOST_VALUES or depth > schemas.DEEPEST:
            _refuse(f"with its aliases, the file is over {MOST_VALUES:,} values or {schemas.DEEPEST} levels", node)


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and node.value in _NULLS


def _check_plain(node: Any, field: str) -> None:
    """Refuse characters that word processors and web pages leave, which YAML would take as part of the text."""
    if node.style:
        return
    if odd := _invisible(node.value):
        _refuse(_unwanted(odd), node, field)
    if node.value.startswith(_CURLY_QUOTES):
        _refuse('there is a curly quote; use a straight one (")', node, field)


def needs_quotes(text: str) -> bool:
    return bool(_invisible(text) or _CONTROL.search(text)) or text.startswith(_CURLY_QUOTES)


def _invisible(text: str) -> str:
    if text.isascii():
        return ""
    return next((char for char in text if not char.isascii() and unicodedata.category(char) in ("Zs", "Cf")), "")


def _unwanted(char: str) -> str:
    return f"there is {_named(char)}; use an ordinary space, or remove it"


def _named(char: str) -> str:
    name = unicodedata.name(char, "control character").lower().replace("zero width no-break space", "byte-order mark")
    return f"{'an' if name[0] in 'aeiou' else 'a'} {name} (U+{ord(char):04X})"


def _refuse(message: str, where: Any, field: str = "") -> NoReturn:
    raise Invalid(faults=[Fault(message, field, where.start_mark.line + 1)])
