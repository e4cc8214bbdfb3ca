"""The grammars of tool_choice and strict, seen as the masks that the engine gets."""

import random
from dataclasses import replace

import jsonschema
import pytest
from reading import Read, gathered, parts_of
from spellings import SPELLINGS, answer, thought
from talking import LISTED, calls_in, template

import trelliq
from trelliq._turns import FORMAT_NAMES, Tool
from trelliq._turns.formats import FORMATS

STRICT = [replace(tool, strict=True) for tool in LISTED]
CALL = SPELLINGS["hermes"].one
RICH = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "level": {"enum": ["low", 2, None]},
        "note": {"type": ["string", "null"], "maxLength": 3},
        "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["code", "points"],
    "$defs": {
        "point": {
            "type": "object",
            "properties": {"on": {"type": "boolean"}, "x": {"type": "integer", "minimum": 0, "maximum": 99}},
            "required": ["x"],
        }
    },
}


@pytest.fixture(params=[False, True], ids=["plain markers", "special markers"])
def special(request):
    return request.param


@pytest.fixture(params=FORMAT_NAMES)
def name(request):
    return request.param


def wrong_calls(name):
    right = SPELLINGS[name].one
    changes = [("forecast", "guess"), ("city", "town"), ("3", "33"), ("3", "true")]
    return [*(right.replace(*change) for change in changes), FORMATS[name].write([("forecast", {"city": "Oslo"})])]


def test_a_required_call(talker, name, special):
    model, spelling = talker(name, special=special), SPELLINGS[name]
    rules = model.rules(tool_choice="required")
    for text in (spelling.one, spelling.of(spelling.clock), thought(name, "Hm.") + spelling.one):
        assert rules.allow(text), text
    assert rules.allow(spelling.both) == (name not in ("llama3", "gpt_oss"))
    for text in ("", answer(name, "Rain."), thought(name, "Hm."), spelling.one + "So", *wrong_calls(name)):
        assert not rules.allow(text), text
    named = model.rules(tool_choice="required", allowed_tools=["forecast"], parallel_calls=False)
    assert named.allow(spelling.one)
    assert not named.allow(spelling.of(spelling.clock))
    assert not named.allow(spelling.of(spelling.forecast, spelling.forecast))


def test_strict_tools_leave_text_free(talker, name, special):
    rules, call = talker(name, special=special).rules(tools=STRICT), SPELLINGS[name].one
    prose = answer(name, 'If a < b, {"name": 1} [x]')
    for text in (prose, call, thought(name, "Hm.") + prose, thought(name, call[:-9]) + call):
        assert rules.allow(text), text
    for text in wrong_calls(name):
        assert not rules.allow(text), text
        assert not rules.allow(thought(name, "Hm.") + text), text
    if name != "llama3":
        assert rules.allow("I'll look.\n" + call)
        assert not rules.allow("I'll look.\n" + wrong_calls(name)[0])


def test_whatever_the_grammar_allows_reads_as_valid_calls(talker, name, special):
    tools = [Tool(name="plot", parameters=RICH, strict=True)]
    rules = talker(name, special=special).rules(tools=tools, tool_choice="required", thinking=False)
    assert rules.allow(FORMATS[name].write([("plot", {"code": "ab", "note": "<", "points": [{"on": True, "x": 7}]})]))
    rng = random.Random(name)
    replies = [reply for _ in range(4) if (reply := rules.wander(rng))]
    assert replies
    for reply in replies:
        assert (reply.text, {called for called, _ in reply.calls}) == ("", {"plot"})
        for _, arguments in reply.calls:
            jsonschema.validate(arguments, RICH)


def test_an_answers_schema_and_calls_are_alternatives(talker, name):
    rules = talker(name, special=True).rules({"json_schema": {"type": "array"}})
    for start in ("", thought(name, "Hm.")):
        assert rules.allow(start + answer(name, "[1]"))
        assert rules.allow(start + SPELLINGS[name].one)
        assert not rules.allow(start + answer(name, "Rain."))


def test_nothing_is_enforced_unless_asked(talker):
    model = talker()
    assert model.plan().plan.restrictors == [None]
    assert model.plan(tools=STRICT, tool_choice="none").plan.restrictors == [None]
    single = model.rules(parallel_calls=False)
    assert single.allow(CALL.replace("city", "town"))
    assert not single.allow(SPELLINGS["hermes"].both)


def test_a_token_that_runs_past_a_marker_must_fit_what_follows(talker):
    rules = talker(markers=[]).rules(tools=STRICT)
    rest = CALL.removeprefix("<tool_call>\n")
    assert rules.allow("So <tool_call", [">\n"], rest)
    assert rules.allow("So <tool_call", ['>{"'], rest[2:])
    assert not rules.allow("So <tool_call", [">x"])
    assert rules.allow("So <b", [">x"])


def test_a_call_waits_for_reasoning_that_the_template_opens(talker):
    model = talker(source=template(calls_in("hermes"), opening="<think>"))
    rules = model.rules(tool_choice="required")
    assert rules.allow("Hm, <tool_call>?\n</think>\n\n", CALL)
    assert not rules.allow("Hm.")
    assert not rules.allow("Hm.</think>Rain.")
    assert not model.rules(tool_choice="required", thinking=False).allow("<think>Hm.</think>", CALL)


@pytest.mark.parametrize(("budget", "reasoning"), [(0, ""), (2, "ab"), (9, "abc")])
def test_a_budget_ends_the_reasoning(talker, budget, reasoning):
    model = talker(script=["<think>", "a", "b", "c", "</think>", "Rain."])
    assert model.reply(reasoning_budget=budget) == Read("Rain.", reasoning)


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "gemma4"])
@pytest.mark.parametrize("schema", [{"not": {"const": 1}}, {"$ref": "#/nowhere"}, {"type": "string", "pattern": "("}])
def test_a_schema_that_cant_be_enforced_is_refused_only_if_strict(talker, name, schema):
    model = talker(name)
    odd = Tool(name="odd", parameters={"properties": {"x": schema}, "required": ["x"]})
    with pytest.raises(trelliq.ArgumentError, match=r"strict tool 'odd' can't be enforced: .* leave out strict"):
        model.plan(tools=[*LISTED, replace(odd, strict=True)])
    rules = model.rules(tools=[*LISTED, odd], tool_choice="required")
    assert rules.allow(FORMATS[name].write([("odd", {"x": "a"})]))
    assert not rules.allow(wrong_calls(name)[1])


@pytest.mark.parametrize("name", ["qwen_xml", "gemma4"])
def test_constants_may_be_written_as_templates_print_them(talker, name):
    properties = {"days": {"type": ["integer", "null"]}, "on": {"type": "boolean"}, "sure": {"const": True}}
    tools = [Tool(name="set", parameters={"properties": properties}, strict=True)]
    model = talker(name)
    rules = model.rules(tools=tools, tool_choice="required")

    def printed(arguments):
        text = FORMATS[name].write([("set", arguments)])
        return text.replace("true", "True").replace("false", "False").replace("null", "None")

    right = {"days": None, "on": False, "sure": True}
    assert rules.allow(printed(right))
    assert gathered(parts_of(model.plan(tools=tools).parser(), [printed(right)])).calls == [("set", right)]
    for wrong in ({"days": True}, {"on": None}, {"sure": False}):
        assert not rules.allow(printed(wrong))


def test_arguments_are_an_object_whatever_the_schema_says(talker):
    odd = Tool(name="odd", parameters={"type": "string"})
    with pytest.raises(trelliq.ArgumentError, match="must be of the type object"):
        talker().plan(tools=[replace(odd, strict=True)])
    rules = talker().rules(tools=[odd], tool_choice="required")
    assert rules.allow(FORMATS["hermes"].write([("odd", {"a": 1})]))
    assert not rules.allow(FORMATS["hermes"].write([("odd", "a")]))


def test_a_record_as_zod_writes_it_can_be_strict(talker):
    record = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "integer"}}
    rules = talker().rules(tools=[Tool(name="count", parameters=record, strict=True)])
    assert rules.allow(FORMATS["hermes"].write([("count", {"a": 1})]))
    assert not rules.allow(FORMATS["hermes"].write([("count", {"a": "1"})]))


def test_a_string_on_lines_of_its_own_ends_where_the_parser_thinks(talker, special):
    model, fields = talker("qwen_xml", special=special), {"tools": STRICT, "tool_choice": "required"}
    rules, call = model.rules(**fields), SPELLINGS["qwen_xml"].one
    for city in ("", "\n\né\n", "a</parameter>\n</function>", "a\n</parameter"):
        text = call.replace("Oslo", city)
        assert rules.allow(text)
        parts = parts_of(model.plan(**fields).parser(), text)
        assert gathered(parts) == Read(calls=[("forecast", {"city": city, "days": 3})])
    for city in ("a\n</parameter> b", "</parameter>"):
        assert not rules.allow(call.replace("Oslo", city))


def test_one_name_may_begin_another(talker, name):
    rules = talker(name).rules(tools=[Tool(name="get"), Tool(name="get_all")], tool_choice="required")
    for called in ("get", "get_all"):
        assert rules.allow(FORMATS[name].write([(called, {})]))
    assert not rules.allow(FORMATS[name].write([("get_", {})]))


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "gemma4"])
def test_references_keep_their_meaning_inside_an_argument(talker, name):
    lists = {"more": {"$ref": "#"}, "sizes": {"$ref": "#/properties/size"}}
    properties = {key: {"type": "array", "items": items} for key, items in lists.items()}
    tree = Tool(name="tree", parameters={"properties": {"size": {"type": "integer"}, **properties}}, strict=True)
    rules = talker(name).rules(tools=[tree], tool_choice="required")
    assert rules.allow(FORMATS[name].write([("tree", {"more": [{"size": 1}], "sizes": [2]})]))
    for wrong in ({"more": [[]]}, {"sizes": ["2"]}):
        assert not rules.allow(FORMATS[name].write([("tree", wrong)]))


@pytest.mark.parametrize("name", ["qwen_xml", "glm", "gemma4"])
def test_a_string_without_quotes_keeps_to_its_length(talker, name, special):
    note = Tool(name="note", parameters={"properties": {"text": {"type": "string", "minLength": 2, "maxLength": 900}}})
    rules = talker(name, special=special).rules(tools=[note], tool_choice="required")
    texts = {"é": False, "éé": True, "a" * 900: True, "a" * 902: False}
    assert {text: rules.allow(FORMATS[name].write([("note", {"text": text})])) for text in texts} == texts
