"""What holds for every format, and each one's other spellings."""

import json

import pytest
from reading import Read, joined, parser, read
from spellings import CLOCK, FORECAST, SPELLINGS, answer, thought

from trelliq._turns import FORMAT_NAMES, Arguments, Call, Text
from trelliq._turns.formats import FORMATS

every_format = pytest.mark.parametrize("name", FORMAT_NAMES)


@every_format
def test_calls_are_read(name):
    spelling = SPELLINGS[name]
    assert read(name, spelling.one) == Read(calls=[FORECAST])
    assert read(name, spelling.of(spelling.clock)) == Read(calls=[CLOCK])
    assert read(name, spelling.both) == Read(calls=[FORECAST, CLOCK])
    assert read(name, f"\n\n{spelling.both}\n") == Read(calls=[FORECAST, CLOCK])


@every_format
def test_reasoning_precedes_calls_or_an_answer(name):
    reasoning = thought(name, "Hm.")
    assert read(name, reasoning + SPELLINGS[name].one) == Read(reasoning="Hm.", calls=[FORECAST])
    assert read(name, reasoning + answer(name, "Rain.")) == Read("Rain.", "Hm.")


@pytest.mark.parametrize("name", [name for name in FORMAT_NAMES if name != "llama3"])
def test_text_may_precede_calls(name):
    assert read(name, "I'll look.\n\n" + SPELLINGS[name].one) == Read("I'll look.", calls=[FORECAST])


@every_format
def test_prose_is_left_as_it_is(name):
    text = '  If a < b, send {"name": "forecast", "arguments": {}} [to] <tool, or <think>.\n\n'
    assert read(name, text) == Read(text)


@every_format
def test_nothing_is_a_call_without_tools(name):
    assert read(name, SPELLINGS[name].one, tools={}) == Read(SPELLINGS[name].one)


@every_format
def test_a_string_is_streamed_as_it_comes(name):
    reader = parser(name)
    assert joined(reader.feed(SPELLINGS[name].one.partition("lo")[0])) == [Call("forecast"), Arguments('{"city": "Os')]
    assert reader.feed("l\N{SNOWMAN}") == [Arguments("l\N{SNOWMAN}")]


@every_format
def test_text_is_held_only_while_it_may_be_a_marker(name):
    reader = parser(name)
    assert reader.feed("Hello") == [Text("Hello")]
    assert reader.feed(" there\n") == [Text(" there")] or name == "llama3"
    assert joined(reader.feed("x"))[-1].text.endswith("x")
    assert reader.finish() == []


@every_format
def test_a_call_that_is_cut_off_invents_nothing(name):
    whole = SPELLINGS[name].one
    assert read(name, whole.partition("lo")[0]) == Read(calls=[("forecast", '{"city": "Os')])
    for length in range(len(whole)):
        result = read(name, whole[:length])
        if not result.calls:
            assert result.text == whole[:length]
            continue
        [(called, arguments)] = result.calls
        assert (called, result.text) == ("forecast", ""), whole[:length]
        if isinstance(arguments, dict):
            assert arguments.items() <= FORECAST[1].items(), whole[:length]


@every_format
def test_what_is_written_reads_back(name):
    arguments = {
        "code": "\n  if a < b:\n\tprint(\"é\\n\", '</x>')\n",
        "empty": "",
        "digits": "007",
        "nested": {"list": [1, -2.5e-3, None, True, {"a": "b, c}"}], "none": {}},
    }
    strings = {key: {"type": "string"} for key in ("code", "empty", "digits")}
    text = FORMATS[name].write([("run.it-now", arguments)])
    assert read(name, text, tools={"run.it-now": {"properties": strings}}) == Read(calls=[("run.it-now", arguments)])


_JSON = json.dumps(FORECAST[1])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", f'<tool_call>{{"arguments":{_JSON},"name":"forecast"}}</tool_call>'),
        ("hermes", f'<tool_call>{{"name":"forecast","arguments":{json.dumps(_JSON)}}}</tool_call>'),
        ("hermes", f'<tool_call>{{"type": "function", "name": "forecast", "parameters": {_JSON}}}'),
        ("hermes", f'<tool_call>\n{{"name": "forecast", "arguments": {_JSON}\n</tool_call>'),
        ("hermes", "<tool_call>{'name': 'forecast', arguments: {city: 'Oslo' 'days': 3,},}</tool_call>"),
        ("qwen_xml", "<function=forecast><parameter=city>Oslo</parameter><parameter=days>3</parameter></function>"),
        ("qwen_xml", SPELLINGS["qwen_xml"].one.removeprefix("<tool_call>\n")),
        ("qwen_xml", SPELLINGS["qwen_xml"].one.replace("</function>\n", "")),
        ("glm", SPELLINGS["glm"].one.replace("\n", "")),
        ("mistral", f"[TOOL_CALLS]forecast[CALL_ID]a1b2c3d4e[ARGS]{_JSON}"),
        ("mistral_json", f'[TOOL_CALLS] [{{"name": "forecast", "arguments": {_JSON}, "id": "a1b2c3d4e"}}]'),
        ("gemma4", '<|tool_call>call:forecast{<|"|>city<|"|>: "Oslo", days: 3}<tool_call|>'),
        ("gpt_oss", f" to=functions.forecast<|channel|>commentary json<|message|>{_JSON}"),
        ("gpt_oss", f"<|channel|>analysis to=functions.forecast code<|message|>{_JSON}"),
        ("gpt_oss", f"<|channel|>commentary to=functions.forecast<|message|>{_JSON}"),
        ("llama3", f'<|python_tag|>{{"type": "function", "name": "forecast", "parameters": {_JSON}}}'),
    ],
)
def test_other_spellings(name, text):
    assert read(name, text) == Read(calls=[FORECAST])


def test_gpt_oss_may_speak_before_a_call():
    text = "<|channel|>commentary<|message|>I'll look.<|end|><|start|>assistant" + SPELLINGS["gpt_oss"].one
    assert read("gpt_oss", thought("gpt_oss", "Hm.") + text) == Read("I'll look.", "Hm.", [FORECAST])
