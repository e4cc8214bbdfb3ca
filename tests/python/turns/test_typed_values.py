"""Where a format has no quotes, the schema says what a value is."""

import json

import pytest
from reading import joined, parser, read
from spellings import SPELLINGS

from trelliq._turns import Arguments

DEFINITIONS = {"count": {"type": "integer"}, "word": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}
OPTIONAL = {"anyOf": [{"type": "string"}, {"type": "null"}]}


def value_of(text, parameters):
    reply = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    [(_, arguments)] = read("qwen_xml", reply, tools={"f": parameters}).calls
    return arguments["x"]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        *[({"type": "string"}, text, text) for text in ("7", "true", "null", '{"a": 1}', '"a"', "", " a\n\n")],
        ({"type": "integer"}, " -7 ", -7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "2.5e1", 25.0),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "array"}, "[1] and [2]", "[1] and [2]"),
        ({"properties": {}}, '{"a": [1]}', {"a": [1]}),
        (OPTIONAL, "null", None),
        (OPTIONAL, "7", "7"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"type": ["string", "integer"]}, "7", 7),
        ({"type": ["string", "integer"]}, "7.5", "7.5"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"const": "true"}, "true", "true"),
        ({"$ref": "#/$defs/count"}, "7", 7),
        ({"allOf": [{"$ref": "#/$defs/word"}]}, "7", "7"),
        ({"$ref": "#/$defs/loop"}, "7", 7),
        ({"$ref": "other.json"}, "7", 7),
        ({}, "7", 7),
        ({}, "007", "007"),
        ({}, "Oslo", "Oslo"),
        ({}, json.dumps([1] * 50), [1] * 50),
        ({"type": 5, "enum": 5, "anyOf": 5}, "7", 7),
        ({"type": "string", "enum": 5}, "7", "7"),
        (True, "false", False),
    ],
)
def test_a_value_gets_its_type(schema, text, value):
    found = value_of(text, {"properties": {"x": schema}, "$defs": DEFINITIONS})
    assert (type(found), found) == (type(value), value)


@pytest.mark.parametrize(
    "parameters",
    [
        {"additionalProperties": {"type": "string"}},
        {"anyOf": [{"properties": {"y": {}}}, {"properties": {"x": {"type": "string"}}}]},
        {"allOf": [{"properties": {"y": {}}}, {"properties": {"x": {"type": "string"}}}]},
        {"$ref": "#/$defs/own", "$defs": {"own": {"properties": {"x": {"type": "string"}}}}},
    ],
)
def test_an_argument_is_found_wherever_it_is_described(parameters):
    assert value_of("7", parameters) == "7"


def test_deepseek_says_itself_what_is_a_string():
    text = SPELLINGS["deepseek_v4"].one.replace("Oslo", "7")
    assert read("deepseek_v4", text, tools={"forecast": {}}).calls == [("forecast", {"city": "7", "days": 3})]


def test_a_long_optional_string_is_streamed():
    parts = parser("qwen_xml", {"f": {"properties": {"x": OPTIONAL}}}).feed("<function=f><parameter=x>" + "a" * 99)
    assert joined(parts)[-1] == Arguments('{"x": "' + "a" * 99)
