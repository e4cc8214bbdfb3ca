"""What a tool's JSON schema says of one argument, for formats that write strings without quotes."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from trelliq._turns.formats import to_json
from trelliq._turns.values import escaped, mended

Schema: TypeAlias = Mapping[str, Any]

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_BY_FIRST_CHARACTER = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
_NOT_STRINGS = frozenset({"object", "array", "boolean", "null", "number", "integer"})
_MAX_DEPTH = 32
_LONGEST_SCALAR = 64


def branches(schema: object, root: Schema) -> list[dict[str, Any]]:
    """The schema as alternatives that have no $ref or anyOf, and one "type" each, or none if any will do."""
    return list(_branches(schema, root, set(), 0))


def _branches(schema: object, root: Schema, followed: set[str], depth: int) -> Iterator[dict[str, Any]]:
    if not isinstance(schema, Mapping) or depth > _MAX_DEPTH:
        yield from [] if schema is False else [{}]
        return
    match schema:
        case {"$ref": str(reference), **rest}:
            options = [] if reference in followed else [_target(reference, root)]
            followed.add(reference)
        case {"anyOf": [*options], **rest} | {"oneOf": [*options], **rest}:
            pass
        case {"allOf": [only], **rest}:
            options = [only]
        case _:
            yield from _by_type(dict(schema))
            return
    for option in options:
        yield from _branches({**rest, **option} if isinstance(option, Mapping) else option, root, followed, depth + 1)


def _target(reference: str, root: Schema) -> object:
    node: object = root
    for step in reference.split("/")[1:]:
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, Mapping) else None
    return node if reference.startswith("#") and node is not None else {"unresolved": reference}


def _by_type(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    listed = schema.pop("enum", None)
    values = [schema.pop("const")] if "const" in schema else listed
    if isinstance(values, list):
        groups: dict[str, list[object]] = {}
        for value in values:
            groups.setdefault(_TYPES.get(type(value), "null"), []).append(value)
        yield from (schema | {"type": kind, "enum": group} for kind, group in groups.items())
        return
    parts = schema["allOf"] if isinstance(schema.get("allOf"), list) else []
    stated = next((part["type"] for part in [schema, *parts] if isinstance(part, Mapping) and "type" in part), None)
    stated = stated or ("object" if "properties" in schema else "array" if "items" in schema else None)
    kinds = [kind for kind in (stated if isinstance(stated, list) else [stated]) if isinstance(kind, str)]
    if not kinds:
        yield {key: value for key, value in schema.items() if key != "type"}
    for kind in dict.fromkeys([*kinds, "null"] if kinds and schema.get("nullable") is True else kinds):
        yield schema | {"type": kind}


def _argument(parameters: Schema, key: str) -> list[dict[str, Any]]:
    owners = branches(parameters, parameters)
    parts = [part for owner in owners if isinstance(owner.get("allOf"), list) for part in owner["allOf"]]
    owners += _branches({"anyOf": parts}, parameters, set(), 0)
    listed = [owner["properties"] for owner in owners if isinstance(owner.get("properties"), Mapping)]
    schemas = [properties[key] for properties in listed if key in properties]
    return branches({"anyOf": schemas or [parameters.get("additionalProperties") or {}]}, parameters)


class TypedValue:
    """Turns the text of one argument into JSON. A string is passed on as it comes, and anything else once whole."""

    def __init__(self, parameters: Schema, key: str, flag: str | None) -> None:
        options = _argument(parameters, key)
        kinds = {option.get("type") for option in options}
        self._words = [word for option in options if option.get("type") == "string" for word in option.get("enum", [])]
        self._guessing = not kinds or not kinds <= _NOT_STRINGS | {"string"}
        self._others = _NOT_STRINGS if self._guessing else _NOT_STRINGS & kinds
        self._may_be_string = self._guessing or "string" in kinds
        if flag == "true" and self._may_be_string:
            self._others = frozenset()
        elif flag == "false" and self._others:
            self._may_be_string = False
        self._held: list[str] = []
        self._size = 0
        self._first = ""
        self._is_string = False

    def add(self, text: str) -> str:
        if self._is_string:
            return escaped(text)
        self._held.append(text)
        self._size += len(text)
        self._first = self._first or text.lstrip()[:1]
        if not self._must_be_string():
            return ""
        self._is_string = True
        return '"' + escaped("".join(self._held))

    def _must_be_string(self) -> bool:
        if not self._others:
            return True
        nested = self._first in ("{", "[") and _BY_FIRST_CHARACTER[self._first] in self._others
        return self._may_be_string and self._size > _LONGEST_SCALAR and bool(self._first) and not nested

    def end(self) -> str:
        if self._is_string:
            return '"'
        text = "".join(self._held)
        value = None if text in self._words or not self._others else mended(text)
        if value is None:
            return to_json(text)
        kind = _BY_FIRST_CHARACTER.get(value[0], "integer" if re.fullmatch(r"-?\d+", value) else "number")
        fits = kind in self._others or (kind == "integer" and "number" in self._others)
        return value if fits or not self._may_be_string else to_json(text)

    def unfinished(self) -> str:
        """What was held of a value that has no end, as the start of a string."""
        return "" if self._is_string else '"' + escaped("".join(self._held))
