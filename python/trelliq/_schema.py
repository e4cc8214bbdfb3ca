"""Narrows a JSON schema to what its author meant. Whatever matches the result also matches the original."""

from collections.abc import Iterator
from typing import Any

_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_LISTED = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLE = ("items", "additionalProperties")
_COMBINING = {"anyOf", "oneOf", "$ref"}
_OPENING = {"additionalProperties", "patternProperties", "minProperties"}


def narrow(schema: Any) -> None:
    """Changes it in place. What is malformed is left for llguidance to refuse."""
    parts = list(subschemas(schema))
    for part in parts:
        _require_tag(part, schema)
    # An object that several schemas describe together has more keys than any one of them lists.
    if any("allOf" in part or ("properties" in part and part.keys() & _COMBINING) for part in parts):
        return
    for part in parts:
        listed, required = part.get("properties"), part.get("required", [])
        # Otherwise a model invents keys, often without end.
        well_formed = isinstance(listed, dict) and isinstance(required, list)
        if listed and well_formed and all(str(key) in listed for key in required) and not part.keys() & _OPENING:
            part["additionalProperties"] = False


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if not isinstance(schema, dict):
        return
    yield schema
    for key, value in schema.items():
        named = value.values() if key in _NAMED and isinstance(value, dict) else []
        for child in value if key in _LISTED and isinstance(value, list) else [value] if key in _SINGLE else named:
            yield from subschemas(child)


def _require_tag(union: dict[str, Any], root: dict[str, Any]) -> None:
    """Pydantic leaves a union's tag optional if it has a default, yet can't read a value without it."""
    match union, root:
        case {"discriminator": {"propertyName": str(tag)}, "oneOf": list(options)}, {"$defs": dict(definitions)}:
            for name, definition in definitions.items():
                if {"$ref": f"#/$defs/{name}"} not in options or not isinstance(definition, dict):
                    continue
                if isinstance(required := definition.setdefault("required", []), list) and tag not in required:
                    required.append(tag)
