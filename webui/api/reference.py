"""Serves the OpenAPI document, and a page that shows it with nothing from another origin. Neither needs a token."""

import json
from functools import cache
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.urls import path
from django.views.decorators.http import require_safe
from drf_spectacular.generators import SchemaGenerator

from webui.api import problems

POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def only_the_api(endpoints: list[Any]) -> list[Any]:
    return [endpoint for endpoint in endpoints if endpoint[0].startswith("/api/v1/")]


def complete(result: dict[str, Any], **_: Any) -> dict[str, Any]:
    components = result.setdefault("components", {})
    components.setdefault("schemas", {})["Problem"] = problems.SCHEMA
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    for route in result["paths"].values():
        for operation in route.values():
            if body := operation.get("requestBody"):
                # No body at all is read as an empty JSON object, or as an empty file.
                [(kind, content)] = body["content"].items()
                body["required"] = kind == "application/yaml" or "required" in content["schema"]
    return result


@cache
def _document() -> str:
    return json.dumps(SchemaGenerator().get_schema(public=True))


@require_safe
def document(request: HttpRequest) -> HttpResponse:
    return HttpResponse(_document(), content_type="application/json")


@require_safe
def page(request: HttpRequest) -> HttpResponse:
    response = render(request, "api/reference.html")
    response["Content-Security-Policy"] = POLICY
    return response


urlpatterns = [path("openapi.json", document, name="openapi"), path("docs/", page, name="api-reference")]
