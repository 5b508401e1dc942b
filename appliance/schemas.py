"""Validates documents by JSON Schema, and says what is wrong in words that name the field and the way out.

A schema may say in `x-expects` what its `pattern` stands for. The value of a `writeOnly` field is never quoted.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators

from appliance.errors import Fault, Invalid, nearest

Schema = Mapping[str, Any]

MOST_FAULTS = 20
DEEPEST = 32
LARGEST_NUMBER = 2**53

NAME: dict[str, Any] = {
    "type": "string",
    "pattern": "^[A-Za-z0-9][A-Za-z0-9._@-]{0,63}$",
    "x-expects": "a name of at most 64 letters, digits and . _ @ -, starting with a letter or a digit",
}
VARIABLE: dict[str, Any] = {
    "type": "string",
    "pattern": "^[A-Za-z_][A-Za-z0-9_]{0,127}$",
    "x-expects": "a variable's name: letters, digits and _, not starting with a digit",
}
DESCRIPTION: dict[str, Any] = {"type": "string", "maxLength": 1000}
STRING: dict[str, Any] = {"type": "string"}
INTEGER: dict[str, Any] = {"type": "integer"}
BOOLEAN: dict[str, Any] = {"type": "boolean"}
TIME: dict[str, Any] = {"type": "string", "format": "date-time"}


def record(properties: Mapping[str, Schema], required: Iterable[str] = (), **more: Any) -> dict[str, Any]:
    """Return the schema of an object that has only these fields."""
    schema = {"type": "object", "properties": dict(properties), "additionalProperties": False, **more}
    return {**schema, "required": names} if (names := list(required)) else schema


def complete(properties: Mapping[str, Schema]) -> dict[str, Any]:
    """Return the schema of an object that has exactly these fields, as replies do."""
    return record(properties, required=properties)


def mapping(keys: Schema, values: Schema, most: int = 10_000) -> dict[str, Any]:
    return {"type": "object", "maxProperties": most, "propertyNames": keys, "additionalProperties": values}


def array(items: Schema, most: int = 10_000, **more: Any) -> dict[str, Any]:
    return {"type": "array", "maxItems": most, "items": items, **more}


def integer(least: int = 1, most: int = 2**31 - 1, **more: Any) -> dict[str, Any]:
    return {"type": "integer", "minimum": least, "maximum": most, **more}


def nullable(schema: Schema) -> dict[str, Any]:
    return {**schema, "type": [schema["type"], "null"]}


def validate(document: Any, schema: Schema, field: str = "") -> None:
    """Raise Invalid, with a fault for each thing that is wrong. `field` is where `document` lies in a larger one."""
    check_storable(document, field)
    found = (fault for error in _Validator(schema).iter_errors(document) for fault in _faults(error, field))
    if faults := list(dict.fromkeys(islice(found, MOST_FAULTS))):
        raise Invalid(faults=faults)


def check_storable(value: Any, field: str = "", depth: int = 0) -> None:
    """Refuse what JSON can spell but a database, a command line or UTF-8 cannot carry."""
    if isinstance(value, str):
        if flaw := _flaw(value):
            raise Invalid(faults=[Fault(f"contains {flaw}", field)])
    elif isinstance(value, int | float):
        if not abs(value) <= LARGEST_NUMBER:
            raise Invalid(faults=[Fault(f"the number is too large; the limit is {LARGEST_NUMBER}", field)])
    elif depth > DEEPEST:
        raise Invalid(f"the document is nested more than {DEEPEST} levels deep")
    elif isinstance(value, dict):
        for key, item in value.items():
            if flaw := _flaw(str(key)):
                raise Invalid(faults=[Fault(f"a key contains {flaw}", field)])
            check_storable(item, place(field, str(key)), depth + 1)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            check_storable(item, f"{field}[{index}]", depth + 1)


def place(field: str, *steps: str | int) -> str:
    """Format the path of a field, such as `profiles.coding.allow[2]`."""
    for step in steps:
        if isinstance(step, int):
            field += f"[{step}]"
        elif step:
            field += f".{step[:300]}" if field else step[:300]
    return field


_SURROGATE = re.compile("[\ud800-\udfff]")


def _flaw(text: str) -> str:
    if "\0" in text:
        return "a NUL character"
    return "a lone surrogate, which is not text" if not text.isascii() and _SURROGATE.search(text) else ""


def _pattern(validator: Any, pattern: str, instance: Any, schema: Schema) -> Iterator[ValidationError]:
    # Python's `$` also matches before a final line break; JSON Schema's does not.
    strict = pattern[:-1] + r"\Z" if pattern.endswith("$") else pattern
    if isinstance(instance, str) and not re.search(strict, instance):
        yield ValidationError("")


def _unless_over(keyword: str, bound: str) -> Any:
    """Wrap `keyword` to skip a collection that is too long anyway, which is refused without looking inside."""
    check = Draft202012Validator.VALIDATORS[keyword]

    def bounded(validator: Any, value: Any, instance: Any, schema: Schema) -> Iterator[ValidationError]:
        if not (bound in schema and isinstance(instance, list | dict) and len(instance) > schema[bound]):
            yield from check(validator, value, instance, schema)

    return bounded


_Validator = validators.extend(
    Draft202012Validator,
    {
        "pattern": _pattern,
        "items": _unless_over("items", "maxItems"),
        "uniqueItems": _unless_over("uniqueItems", "maxItems"),
        "propertyNames": _unless_over("propertyNames", "maxProperties"),
        "additionalProperties": _unless_over("additionalProperties", "maxProperties"),
    },
)

_TYPES = {
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "array": "a list",
    "object": "a mapping of names to values",
    "null": "null",
}


def _faults(error: Any, within: str) -> Iterator[Fault]:
    field = place(within, *error.absolute_path)
    if error.validator == "additionalProperties":
        known = list(error.schema.get("properties", ()))
        for key in (key for key in error.instance if key not in known):
            hint = nearest(str(key), known) or f"; the fields are: {', '.join(known) or 'none'}"
            yield Fault(f"unknown field {_quoted(key)}{hint}", place(field, str(key)))
    elif error.validator == "required":
        yield from (
            Fault("is required", place(field, key)) for key in error.validator_value if key not in error.instance
        )
    elif "propertyNames" in error.relative_schema_path:
        yield Fault(_cause(error), place(field, str(error.instance)))
    else:
        yield Fault(_cause(error), field)


def _cause(error: Any) -> str:
    bound, value = error.validator_value, error.instance
    shown = "the value" if error.schema.get("writeOnly") else _quoted(value)
    match error.validator:
        case "type":
            wanted = " or ".join(_TYPES[name] for name in ([bound] if isinstance(bound, str) else bound))
            return f"must be {wanted}" + ("" if error.schema.get("writeOnly") else f", not {shown}")
        case "enum":
            choices = list(map(str, bound))
            hint = nearest(value, choices) if isinstance(value, str) else ""
            return f"{shown} is not valid{hint}" if hint else f"{shown} is not one of: {', '.join(choices)}"
        case "const":
            return f"must be {_quoted(bound)}, not {shown}"
        case "minimum":
            return f"must be at least {bound}, not {shown}"
        case "maximum":
            return f"must be at most {bound}, not {shown}"
        case "minLength" | "minItems" | "minProperties" if bound == 1:
            return "must not be empty"
        case "minLength":
            return f"must have at least {bound} characters"
        case "maxLength":
            return f"has {len(value):,} characters; the limit is {bound:,}"
        case "maxItems" | "maxProperties":
            return f"has {len(value):,} entries; the limit is {bound:,}"
        case "uniqueItems":
            return "has the same entry twice"
    if expected := error.schema.get("x-expects"):
        return f"{shown} is not {expected}"
    if error.validator == "pattern":
        return f"{shown} does not match {bound}"
    return f"{shown} is not valid" if error.schema.get("writeOnly") else error.message[:300]


def _quoted(value: Any) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "a mapping"
    text = json.dumps(value, default=str)
    return text if len(text) <= 100 else f"{text[:99]}…"
