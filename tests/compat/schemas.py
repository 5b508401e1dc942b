"""Compares two JSON Schemas by what they allow, however each is written."""

import re
from functools import cache

from hypothesis import find, settings, strategies
from hypothesis.errors import NoSuchExample

ALL_TYPES = frozenset(("null", "boolean", "integer", "number", "string", "array", "object"))
FLOORS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
CEILINGS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
DEMANDS = ("uniqueItems", "multipleOf", "dependentRequired", "not", "if", "contains")
_TYPE_OF = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}


def resolve(node, document):
    while isinstance(node, dict) and "$ref" in node:
        target = document
        for step in node["$ref"].split("/")[1:]:
            target = target[step]
        node = target | {key: value for key, value in node.items() if key != "$ref"}
    return node


def alternatives(schema, document):
    """The schema as a list of plain ones, of one type each, with no references or combinators at the top."""
    if schema is False:
        return []
    schema = {} if schema is True else dict(resolve(schema, document))
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    groups = [[part] for part in schema.pop("allOf", [])]
    groups += [schema.pop(word) for word in ("anyOf", "oneOf") if word in schema]
    named = schema.get("type", ALL_TYPES)
    types = {named} if isinstance(named, str) else set(named)
    if "number" in types:
        types.add("integer")
    if "enum" in schema:
        types &= {_TYPE_OF[type(value)] for value in schema["enum"]}
    found = [schema | {"type": one} for one in sorted(types)]
    for one in found:
        if "enum" in one:
            one["enum"] = [value for value in one["enum"] if _TYPE_OF[type(value)] == one["type"]]
    for group in groups:
        parts = [one for part in group for one in alternatives(part, document)]
        found = [_both(one, part) for one in found for part in parts if one["type"] == part["type"]]
    return found


def _both(one, other):
    properties = one.get("properties", {}) | other.get("properties", {})
    return one | other | {"properties": properties, "required": [*one.get("required", ()), *other.get("required", ())]}


class Comparison:
    """`old` and `new` are the documents in which references are looked up."""

    def __init__(self, old, new):
        self.old, self.new = old, new

    def request(self, old, new, place):
        """Each way in which `new` refuses something that `old` took."""
        if old in ({}, True) and new in ({}, True):
            return
        after = _joined(alternatives(new, self.new))
        for before in alternatives(old, self.old):
            tries = [list(self._takes(before, one, place)) for one in after if one["type"] == before["type"]]
            yield from min(tries, key=len, default=[f"{place}: does not take the type {before['type']}"])

    def reply(self, old, new, place):
        """Each way in which `new` lacks something that `old` gave. Fields and values may be added."""
        if old in ({}, True):
            return
        before, after = _joined(alternatives(old, self.old)), _joined(alternatives(new, self.new))
        if added := {one["type"] for one in after} - {one["type"] for one in before}:
            yield f"{place}: may also be {', '.join(sorted(added))}"
        for one in before:
            tries = [list(self._gives(one, other, place)) for other in after if other["type"] == one["type"]]
            yield from min(tries, key=len, default=[])

    def _takes(self, old, new, place):
        if "enum" in new and "enum" not in old:
            yield f"{place}: takes only {new['enum']}"
        yield from _lost_values(old, new, place)
        for words, stricter in ((FLOORS, max), (CEILINGS, min)):
            for word in (word for word in words if word in new):
                if word not in old or stricter(old[word], new[word]) != old[word]:
                    yield f"{place}: {word} was {old.get(word)}, and is {new[word]}"
        yield from (f"{place}: {word} is new" for word in DEMANDS if new.get(word) not in (None, False, old.get(word)))
        if "default" in old and new.get("default") != old["default"]:
            yield f"{place}: the default was {old['default']!r}, and is {new.get('default')!r}"
        match old["type"]:
            case "string" if new.get("pattern") not in (None, old.get("pattern")):
                if (refused := _refused(old.get("pattern", ""), new["pattern"])) is not None:
                    yield f"{place}: does not take {refused!r}"
            case "array":
                yield from self.request(old.get("items", {}), new.get("items", {}), f"{place}[]")
            case "object":
                yield from self._takes_fields(old, new, place)

    def _takes_fields(self, old, new, place):
        fields, others = new.get("properties", {}), new.get("additionalProperties", {})
        for name, schema in old.get("properties", {}).items():
            if name in fields:
                yield from self.request(schema, fields[name], f"{place}.{name}")
            else:
                yield f"{place}.{name}: is gone"
        yield from (f"{place}.{name}: is required" for name in {*new.get("required", ())} - {*old.get("required", ())})
        yield from self.request(old.get("additionalProperties", {}), others, f"{place}.*")
        keys = [{"type": "string"} | one.get("propertyNames", {}) for one in (old, new)]
        yield from self.request(*keys, f"{place} (keys)")

    def _gives(self, old, new, place):
        yield from _lost_values(old, new, place)
        if old.get("format") not in (None, new.get("format")) and old["type"] == "string":
            yield f"{place}: is not {old['format']}"
        if old["type"] == "array":
            yield from self.reply(old.get("items", {}), new.get("items", {}), f"{place}[]")
        if old["type"] == "object":
            for name, schema in old.get("properties", {}).items():
                if name not in new.get("properties", {}):
                    yield f"{place}.{name}: is gone"
                    continue
                if name in old.get("required", ()) and name not in new.get("required", ()):
                    yield f"{place}.{name}: may be left out"
                yield from self.reply(schema, new["properties"][name], f"{place}.{name}")
            if values := old.get("additionalProperties"):
                yield from self.reply(values, new.get("additionalProperties", {}), f"{place}.*")


def _joined(found):
    """Makes one list of the values that several alternatives of one type list."""
    lists = {}
    for one in found:
        if "enum" in one:
            lists[one["type"]] = one | {"enum": [*lists.get(one["type"], {}).get("enum", ()), *one["enum"]]}
    return [one for one in found if "enum" not in one] + list(lists.values())


def _lost_values(old, new, place):
    if "enum" in old and "enum" in new:
        yield from (f"{place}: the value {value!r} is gone" for value in old["enum"] if value not in new["enum"])


@cache
def _refused(old, new):
    """A text that matches the pattern `old` and not `new`, if a seeded search finds one."""
    texts = strategies.from_regex(re.sub(r"\$$", r"\\Z", old))
    try:
        return find(texts, lambda text: not re.search(new, text), settings=_SEARCH)
    except NoSuchExample:
        return None


_SEARCH = settings(max_examples=300, derandomize=True, database=None)
