"""Bases and fields for the serializers of replies. Requests are validated by JSON Schema instead."""

from typing import Any, get_type_hints

from drf_spectacular.drainage import set_override
from drf_spectacular.plumbing import resolve_type_hint
from rest_framework import serializers

from appliance.schemas import Schema


class ModelReply(serializers.ModelSerializer):
    def get_field_names(self, declared_fields: Any, info: Any) -> list[str]:
        """`Meta.fields` need not repeat the fields that are declared."""
        return list(dict.fromkeys([*self.Meta.fields, *declared_fields]))

    def build_standard_field(self, field_name: str, model_field: Any) -> Any:
        """Leave out what concerns input. A column's default would make its field optional in the OpenAPI document."""
        kind, options = super().build_standard_field(field_name, model_field)
        return kind, {name: options[name] for name in ("allow_null", "choices") if name in options}


class DataclassReply(serializers.Serializer):
    dataclass: type

    def get_fields(self) -> dict[str, Any]:
        """Add each field of `dataclass` that is not declared."""
        declared, hints = super().get_fields(), get_type_hints(self.dataclass)
        return {name: declared.get(name) or Plain(resolve_type_hint(hint)) for name, hint in hints.items()} | declared


class Plain(serializers.Field):
    """A value that is sent as it is, and that a JSON Schema describes."""

    def __init__(self, schema: Schema, **options: Any) -> None:
        super().__init__(**options)
        set_override(self, "field", dict(schema))

    def to_representation(self, value: Any) -> Any:
        return value


class Texts(serializers.ListField):
    child = serializers.CharField()


class TextOrNull(serializers.CharField):
    """Text that is null when it is empty."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_null=True, **options)

    def to_representation(self, value: Any) -> Any:
        return value or None
