"""OpenAPI 3.0 schemas, as Gemini's function declarations have them, turned into JSON Schema."""

import re
from contextlib import suppress
from typing import Any

_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")  # protobuf numbers them from 1
_SPELLINGS = {"type_": "type", "format_": "format", "ref": "$ref", "defs": "$defs"}
_LIMITS = re.compile(r"(min|max)(imum|Items|Length|Properties)")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not")


def as_json_schema(schema: Any) -> Any:
    """What is JSON Schema already keeps its meaning."""
    if isinstance(schema, list):
        return [as_json_schema(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    # SDKs write every field that is not set as null.
    made = {_keyword(key): value for key, value in schema.items() if value is not None or key == "const"}
    for key, value in made.items():
        if key in _BY_NAME and isinstance(value, dict):
            made[key] = {name: as_json_schema(each) for name, each in value.items()}
        elif key in _NESTED:
            made[key] = as_json_schema(value)
        elif _LIMITS.fullmatch(key):
            made[key] = _number(value)
    if types := _types(made.pop("type", [])):
        made["type"] = types[0] if len(types) == 1 else types
    if types in (["integer"], ["number"]) and isinstance(made.get("enum"), list):
        made["enum"] = [_number(each) for each in made["enum"]]
    if isinstance(schema.get("ref"), str):
        made["$ref"] = schema["ref"].replace("#/defs/", "#/$defs/")
    for exclusive, limit in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if "$schema" not in made and isinstance(made.get(exclusive), bool) and made.pop(exclusive) and limit in made:
            made[exclusive] = made.pop(limit)
    if made.pop("nullable", False) is True:
        _allow_null(made, types)
    return made


def _keyword(key: str) -> str:
    return _SPELLINGS.get(key) or re.sub(r"_(\w)", lambda match: match[1].upper(), key)


def _types(given: Any) -> list[Any]:
    names = [
        _TYPES[each - 1] if type(each) is int and 0 < each <= len(_TYPES) else str(each).lower().removeprefix("type.")
        for each in (given if isinstance(given, list) else [given])
    ]
    return [name for name in names if name not in ("type_unspecified", "0")]


def _number(value: Any) -> Any:
    """Protobuf's JSON has 64-bit integers as text."""
    for kind in (int, float) if isinstance(value, str) else ():
        with suppress(ValueError):
            return kind(value)
    return value


def _allow_null(schema: dict[str, Any], types: list[Any]) -> None:
    if types and "null" not in types:
        schema["type"] = [*types, "null"]
    if isinstance(schema.get("enum"), list):
        schema["enum"] = [*schema["enum"], None]
    if alternatives := {key: schema.pop(key) for key in ("$ref", "anyOf", "oneOf", "allOf") if key in schema}:
        schema["anyOf"] = [alternatives, {"type": "null"}]
