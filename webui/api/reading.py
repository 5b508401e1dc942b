"""Reads a request's body and query within limits, trusting nothing in them."""

import ipaddress
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from django.http import HttpRequest, QueryDict

from appliance import schemas
from appliance.environment import host_settings
from appliance.errors import Fault, Invalid, TooLarge

JSON_LIMIT = 2**20
_CHUNK = 2**18
_NUMBER = re.compile(r"-?[0-9]{1,20}(\.[0-9]{1,20})?([eE][-+]?[0-9]{1,3})?")


def source(meta: Mapping[str, Any]) -> str:
    """The caller's address. Only an installed appliance has a proxy in front of it whose word counts."""
    peer = meta.get("REMOTE_ADDR", "")
    if host_settings.HTTPS and peer in ("127.0.0.1", "::1"):
        try:
            return str(ipaddress.ip_address(meta.get("HTTP_X_FORWARDED_FOR", "").rpartition(",")[2].strip()))
        except ValueError:
            pass
    return peer


def length(request: HttpRequest) -> int:
    """The size that the request announces for its body, or 0."""
    text = str(request.META.get("CONTENT_LENGTH") or "")
    return int(text) if re.fullmatch("[0-9]{1,30}", text) else 0


def chunks(request: HttpRequest, limit: int, what: str = "a request's body") -> Iterator[bytes]:
    """The body as it arrives, chunked or not. Raises TooLarge past `limit`, and Invalid if it is cut short."""
    size = (
        f"{limit >> 30} GiB" if limit % 2**30 == 0 else f"{limit >> 20} MiB" if limit % 2**20 == 0 else f"{limit} bytes"
    )
    too_large = TooLarge(f"{what} is limited to {size}")
    promised = length(request)
    if promised > limit:
        raise too_large
    # Django reads a body without a length as empty, though gunicorn has decoded its chunks.
    chunked = "chunked" in request.META.get("HTTP_TRANSFER_ENCODING", "").lower()
    body = request.META["wsgi.input"] if chunked else request
    total = 0
    while True:
        try:
            chunk = body.read(_CHUNK)
        except Exception as error:  # The server's parser has errors of its own, for bad chunks and trailers.
            raise Invalid("the request's body broke off") from error
        if not chunk:
            break
        total += len(chunk)
        if total > limit:
            raise too_large
        yield chunk
    if total < promised:
        raise Invalid(f"the request's body broke off after {total} of {promised} bytes")


def json_body(request: HttpRequest, limit: int = JSON_LIMIT) -> dict[str, Any]:
    return parse_json(b"".join(chunks(request, limit, "the JSON of one request")) or b"{}")


def parse_json(data: bytes) -> dict[str, Any]:
    """A JSON object that is safe to store."""
    try:
        document = json.loads(data, object_pairs_hook=_once_each, parse_float=_number, parse_constant=_no_constant)
    except json.JSONDecodeError as error:
        raise Invalid(faults=[Fault(f"not JSON: {error.msg}, at column {error.colno}", line=error.lineno)]) from None
    except UnicodeDecodeError:
        raise Invalid("not JSON: the body is not UTF-8 text") from None
    except RecursionError:
        raise Invalid(f"the document is nested more than {schemas.DEEPEST} levels deep") from None
    except ValueError:
        raise Invalid(f"a number is too large; the limit is {schemas.LARGEST_NUMBER}") from None
    if not isinstance(document, dict):
        raise Invalid("the body must be a JSON object")
    schemas.check_storable(document)
    return document


def query(given: QueryDict, parameters: Mapping[str, schemas.Schema]) -> dict[str, Any]:
    values = {}
    for name, texts in given.lists():
        schema = parameters.get(name, {})
        if schema.get("type") == "array":
            values[name] = [_typed(text, schema["items"]) for text in texts]
        elif len(texts) > 1:
            raise Invalid(faults=[Fault("is given more than once", name)])
        else:
            values[name] = _typed(texts[0], schema)
    required = [name for name, schema in parameters.items() if schema.get("x-required")]
    schemas.validate(values, schemas.record(parameters, required))
    return {name: schema["default"] for name, schema in parameters.items() if "default" in schema} | values


def _typed(text: str, schema: schemas.Schema) -> Any:
    if schema.get("type") in ("integer", "number") and _NUMBER.fullmatch(text):
        return _number(text)
    if schema.get("type") == "boolean":
        return {"true": True, "1": True, "false": False, "0": False}.get(text.lower(), text)
    return text


def _number(text: str) -> int | float:
    """JSON Schema counts 2.0 as an integer, so it must be one by the time it is used."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _no_constant(name: str) -> None:
    raise Invalid(f"not JSON: {name} is not a number")


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise Invalid(f"the key {json.dumps(key[:100])} appears twice in one object")
        found[key] = value
    return found
