"""Writes the grammar of a reply's tool calls, in llguidance's Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trelliq import _schema
from trelliq._errors import ArgumentError
from trelliq._grammar import JSON_LAYOUT
from trelliq._turns.formats import FIELDS, KEY_CHARACTER, OPTIONAL_SPACE, Format, Tags, to_json
from trelliq._turns.parser import ENVELOPE_KEYS
from trelliq._turns.reader import MAX_NAME
from trelliq._turns.schemas import Schema, branches

_ANYTHING = "/(?s:.*)/"
# llguidance sees at once that nothing lies outside this. With `_ANYTHING` it tries every length, and gives up.
_ANY_BYTES = r"(~/[^\s\S]/)"
_ANNOTATIONS = ("description", "title", "default", "examples", "$schema", "$comment", "deprecated")
# Where the notation isn't JSON, the rules are written here, and these keywords would go unheeded.
_UNENFORCED = {
    *("allOf", "not", "if", "unresolved", "patternProperties", "propertyNames", "minProperties", "maxProperties"),
    *("dependentRequired", "dependentSchemas", "prefixItems", "contains", "uniqueItems"),
}
_CONSTANTS: dict[str, list[bool | None]] = {"boolean": [True, False], "null": [None]}
_OPEN_FIELDS = {"{id}": "/[a-zA-Z0-9]{9}/", "{key}": f"/{KEY_CHARACTER}{{1,{MAX_NAME}}}/", "{flag}": "/true|false/"}

_ENVELOPE_START = '{"name": "'


def calls_grammar(row: Format, tools: Mapping[str, Schema | None], special: Mapping[str, int], parallel: bool) -> str:
    """A tool without a schema takes any arguments. `special` has the tokens that llguidance matches only by id."""
    return _Writer(row, special).grammar(tools, parallel)


def text_grammar() -> str:
    """For a format whose calls have no marker: any text that the parser won't take for one."""
    call = rf"""\s*(<\|python_tag|\{{[\s,]*["']?({"|".join(ENVELOPE_KEYS)})["'\s:])"""
    return f"start: TEXT\nTEXT: {_ANYTHING} & ~/{call}(?s:.*)/"


def prepared(parameters: Schema) -> dict[str, Any]:
    """A copy with only what constrains, and closed to keys that it doesn't list."""
    schema: dict[str, Any] = {"type": "object", **json.loads(json.dumps(parameters))}
    for part in list(_schema.subschemas(schema)):
        for key in _ANNOTATIONS:
            part.pop(key, None)
        if part.get("propertyNames") == {"type": "string"}:  # Zod writes this for every record.
            del part["propertyNames"]
    if isinstance(schema["type"], list) and "object" in schema["type"]:
        schema["type"] = "object"
    if not parameters or (schema.get("properties") == {} and not schema.get("required")):
        schema.setdefault("additionalProperties", False)
    _schema.narrow(schema)
    return schema


def _standalone(part: Schema, root: Schema) -> Schema:
    """A part of a schema, with a copy of the whole for its references to point into."""
    schema: Schema = json.loads(json.dumps({**part, "$defs": {"whole": root}}))
    for inner in _schema.subschemas(schema):
        if isinstance(reference := inner.get("$ref"), str) and reference.startswith("#"):
            inner["$ref"] = "#/$defs/whole" + reference[1:]
    return schema


def _either(options: list[str]) -> str:
    if not options:
        raise ArgumentError("no value matches it")
    return f"({' | '.join(dict.fromkeys(options))})"


def _check_enforced(schema: Schema) -> None:
    if keywords := sorted(key for key in schema.keys() & _UNENFORCED if schema[key] is not False):
        problem = f"$ref {schema['unresolved']!r}" if "unresolved" in keywords else keywords[0]
        raise ArgumentError(f"{problem} can't be enforced in this model's format")


def _count(schema: Schema, least: str, most: str) -> tuple[int, int | None]:
    low, high = schema.get(least, 0), schema.get(most)
    if type(low) is not int or type(high) not in (int, type(None)) or low < 0 or (high is not None and high < low):
        raise ArgumentError(f"{least} and {most} must be counts, in that order")
    return low, high


def _search(pattern: object) -> str:
    """A schema's pattern may match anywhere, and a terminal must match all."""
    from llguidance import regex_to_lark

    if not isinstance(pattern, str):
        raise ArgumentError("a pattern must be a string")
    start, end = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith("\\$")
    core = regex_to_lark(pattern[start : len(pattern) - end], "dw")
    return f"/{'' if start else '(?s:.*)'}(?:{core}){'' if end else '(?s:.*)'}/"


class _Writer:
    def __init__(self, row: Format, special: Mapping[str, int]) -> None:
        self._row = row
        self._special = special
        self._tokens = re.compile(f"({'|'.join(map(re.escape, sorted(special, key=len, reverse=True))) or '(?!)'})")
        self._names: dict[str, str] = {}
        self._lines: list[str] = []
        self._root: Schema = {}
        self._quoted_rules: dict[str, str] = {}

    def grammar(self, tools: Mapping[str, Schema | None], parallel: bool) -> str:
        row = self._row
        bodies = [self._body(name, schema) for name, schema in tools.items()]
        call = self._rule(f"{self._any_of(row.before)} {_either(bodies)} {self._literal(row.close[0])}")
        more = f"({self._literal(row.gap or chr(10))} {call})*" if parallel and row.parallel else ""
        start = rf"start: /[ \n]{{1,2}}/? {self._literal(row.start)} {call} {more} {self._literal(row.end)}"
        # Forcing would spell fixed text in the tokens that encode it, which for a marker are not those of its rule.
        return "\n".join(['%llguidance {"no_forcing": true}', start, *self._lines])

    def _rule(self, body: str, prefix: str = "r") -> str:
        """A terminal if the prefix is upper case. Tools repeat themselves, so equal bodies share a name."""
        if (name := self._names.get(prefix + body)) is None:
            name = self._names[prefix + body] = f"{prefix}{len(self._names)}"
            self._lines.append(f"{name}: {body}")
        return name

    def _literal(self, pattern: str, **fields: str) -> str:
        items = []
        for part in FIELDS.split(pattern):
            if FIELDS.fullmatch(part):
                items.append(to_json(fields[part[1:-1]]) if part[1:-1] in fields else _OPEN_FIELDS[part])
                continue
            for index, text in enumerate(OPTIONAL_SPACE.split(part)):
                items += [f"{to_json(text)}?"] if index % 2 else self._exact(text)
        return " ".join(items) or '""'

    def _exact(self, text: str) -> list[str]:
        # The lexer never goes back, so a space is a lexeme of its own: spellings may part ways after it.
        parts = [part for piece in self._tokens.split(text) for part in re.split("( )", piece) if part]
        return [
            f"(<[{self._special[part]}]> | {to_json(part)})" if part in self._special else to_json(part)
            for part in parts
        ]

    def _any_of(self, patterns: tuple[str, ...]) -> str:
        return self._rule(_either([self._literal(pattern) for pattern in patterns]))

    def _body(self, name: str, schema: Schema | None) -> str:
        row = self._row
        if schema and schema["type"] != "object":
            raise ArgumentError("the arguments must be of the type object")
        self._root, self._quoted_rules = schema or {}, {}
        if row.tags:
            arguments = self._tagged(row.tags, schema)
        elif row.quote:
            arguments = self._quoted(schema or {"type": "object"})
        else:
            arguments = self._json(schema or {"type": "object"})
        if not row.envelope:
            return self._rule(f"{to_json(name)} {self._any_of(row.after)} {arguments}")
        between = self._literal(f'", "{row.envelope}": ')
        return self._rule(f'{self._literal(_ENVELOPE_START)} {to_json(to_json(name)[1:-1])} {between} {arguments} "}}"')

    def _json(self, schema: Schema) -> str:
        if schema is not self._root and '"$ref"' in to_json(schema):
            schema = _standalone(schema, self._root)
        own = self._root.get("x-guidance")
        options = JSON_LAYOUT | {"coerce_one_of": True} | (own if isinstance(own, dict) else {})
        return self._rule("%json " + json.dumps({**schema, "x-guidance": options}))

    @staticmethod
    def _or_python(rule: str, kinds: Sequence[Schema]) -> str:
        """Qwen's templates print True, False and None, so that is what the models have learned to write."""
        # Any other keyword might rule a value out.
        plain = [kind for kind in kinds if kind.keys() <= {"type", "enum", "nullable"}]
        values = [value for kind in plain for value in kind.get("enum", _CONSTANTS.get(kind["type"], []))]
        return _either([rule, *(f'"{value}"' for value in values if value is None or isinstance(value, bool))])

    def _raw(self, schema: Schema, end: str) -> str:
        """A string as it is, and the text that ends it. They are one lexeme, since the lexer never goes back."""
        _check_enforced(schema)
        if "enum" in schema:
            body = _either([to_json(word) for word in schema["enum"]])
        elif end.startswith("\n") and not schema.keys() & {"minLength", "maxLength", "pattern"}:
            # Inside a line anything goes, which lets llguidance skip most of the vocabulary: ten times as fast.
            line = self._rule(rf"/[^\n]*/ & ~({to_json(end[1:])} /[^\n]*/)", "T")
            body = self._rule(rf'{line} ("\n" {line})*', "T")
        else:
            marker = "".join(f"\\x{{{ord(character):x}}}" for character in end.strip())
            limits = [_ANYTHING, f"~(/(?s:.*){marker}/ {_ANY_BYTES})"]
            if (length := _count(schema, "minLength", "maxLength")) != (0, None):
                limits.append(f"/(?s:.{{{length[0]},{'' if length[1] is None else length[1]}}})/")
            if "pattern" in schema:
                limits.append(_search(schema["pattern"]))
            body = self._rule(" & ".join(limits), "T")
        options = [self._rule(f"{body} {to_json(end)}", "T")]
        text, *rest = self._tokens.split(end, maxsplit=1)
        if rest:
            token, tail = rest
            lexeme = self._rule(f"{body} {to_json(text)}", "T")
            options.append(" ".join([lexeme, f"<[{self._special[token]}]>", *self._exact(tail)]))
        return _either(options)

    def _members(self, schema: Schema) -> list[tuple[str, object, bool]]:
        """Each key, its schema and whether it is required."""
        _check_enforced(schema)
        listed, required = schema.get("properties", {}), schema.get("required", [])
        if not isinstance(listed, dict) or not isinstance(required, list) or {type(key) for key in required} - {str}:
            raise ArgumentError("properties must be an object, and required a list of its keys")
        members: dict[str, object] = listed | {key: {} for key in required if key not in listed}
        if odd := [key for key in members if not re.fullmatch(f"{KEY_CHARACTER}{{1,{MAX_NAME}}}", key)]:
            raise ArgumentError(f"the key {odd[0]!r} can't be written in this model's format")
        return [(key, value, key in required) for key, value in members.items() if value is not False]

    def _tagged(self, tags: Tags, schema: Schema | None) -> str:
        options = []
        for owner in branches(schema or {}, self._root):
            members = [
                self._tag(tags, value, key=key) + "?" * (not required) for key, value, required in self._members(owner)
            ]
            others = owner.get("additionalProperties", {})
            options.append(" ".join(members) or ('""' if others is False else self._tag(tags, others) + "*"))
        return _either(options)

    def _tag(self, tags: Tags, schema: object, **key: str) -> str:
        kinds = branches(schema, self._root)
        padding, end = to_json(tags.padding), tags.padding + tags.end
        options = [
            f"{self._literal(tags.start, **key, **({'flag': 'true'} if 'type' in kind else {}))} {padding} "
            + self._raw(kind, end)
            for kind in kinds
            if kind.get("type", "string") == "string"
        ]
        if others := [kind for kind in kinds if kind.get("type", "string") != "string"]:
            value = self._or_python(self._json(others[0] if len(others) == 1 else {"anyOf": others}), others)
            start = self._literal(tags.start, **key, flag="false")
            options.append(" ".join([start, padding, value, *self._exact(end)]))
        return self._rule(f"{_either(options)} {self._literal(tags.gap)}")

    def _quoted(self, schema: object) -> str:
        """The rule is named before it is written, as a schema may refer to itself."""
        text = to_json(schema)
        if text not in self._quoted_rules:
            name = self._quoted_rules[text] = self._names[f"q{len(self._names)}"] = f"q{len(self._names)}"
            options = [self._quoted_kind(kind) for kind in branches(schema, self._root)]
            self._lines.append(f"{name}: {_either(options)}")
        return self._quoted_rules[text]

    def _quoted_kind(self, schema: Schema) -> str:
        kind, quote = schema.get("type"), self._row.quote
        _check_enforced(schema)
        if kind is None:
            return self._quoted({**schema, "type": ["string", "number", "boolean", "null", "array", "object"]})
        if kind == "string":
            return " ".join([*self._exact(quote), self._raw(schema, quote)])
        if kind not in ("array", "object"):
            return self._or_python(self._json(schema), [schema])
        if "enum" in schema:
            raise ArgumentError("an enum of arrays or objects can't be enforced in this model's format")
        if kind == "object":
            return f'"{{" {self._quoted_members(schema)} "}}"'
        low, high = _count(schema, "minItems", "maxItems")
        if high == 0:
            return '"[" "]"'
        item = self._quoted(schema.get("items", {}))
        more = "" if high == 1 else f'("," {item}){{{max(low - 1, 0)},{"" if high is None else high - 1}}}'
        return f'"[" ({item} {more}){"?" * (low == 0)} "]"'

    def _quoted_members(self, schema: Schema) -> str:
        # The template lists keys in alphabetical order, and so does the model.
        members = sorted(self._members(schema), key=lambda member: member[0].lower())
        if not members and (others := schema.get("additionalProperties", {})) is not False:
            member = rf'/[\w$@.-]+/ ":" {self._quoted(others)}'
            return f'({member} ("," {member})*)?'
        first = rest = '""'
        for key, value, required in reversed(members):
            spelled = [to_json(key)] if re.fullmatch(r"[\w$@.-]+", key) else [to_json(to_json(key))]
            member = " ".join([*spelled, '":"', self._quoted(value)])
            first = self._rule(f"{member} {rest}" + f" | {first}" * (not required))
            rest = self._rule(f'("," {member}){"?" * (not required)} {rest}')
        return first
