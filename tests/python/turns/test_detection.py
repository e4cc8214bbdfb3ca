"""From a model's files to its replies, with no settings."""

import pytest
from reading import Read, gathered, parts_of
from spellings import FORECAST
from talking import LISTED, called, calls_in, result, template

import trelliq
from support import user
from trelliq._turns import FORMAT_NAMES, Tool

HISTORY = [*user("Hi"), called("a"), result("a", "Rain")]


@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_the_template_shows_the_format(talker, name):
    model = talker(name)
    assert model.dialogue.tool_format == name
    prompt = model.prompt(HISTORY, tools=LISTED)
    assert prompt.startswith('<|im_start|>tools [{"type": "function", "function": {"name": "forecast"')
    assert "<|im_start|>tool Rain" in prompt


def test_markers_that_a_template_only_mentions_dont_count(talker):
    source = "Never write <tool_call><function=f> or [TOOL_CALLS]." + template(calls_in("minimax"))
    assert talker("minimax", source).dialogue.tool_format == "minimax"


@pytest.mark.parametrize(
    "calls", ["", "{% for c in m.tool_calls %}[{{ c.function.name }}({{ c.function.arguments }})]{% endfor %}"]
)
def test_a_model_without_a_known_format_is_taught_one(talker, calls):
    model = talker(source=template(calls))
    prompt = model.prompt(HISTORY, tools=LISTED)
    assert model.dialogue.tool_format == "hermes"
    assert prompt.startswith("<|im_start|>system You can use these tools")
    assert "Gives the forecast." in prompt
    assert prompt.endswith(
        'assistant <tool_call>\n{"name": "forecast", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'
        "<|im_start|>user <tool_response>\nRain\n</tool_response><|im_end|><|im_start|>assistant "
    )


def test_a_format_that_is_named_is_used_throughout(talker):
    model = talker("hermes", tool_format="mistral")
    prompt = model.prompt(HISTORY, tools=LISTED)
    assert model.dialogue.tool_format == "mistral"
    assert '[TOOL_CALLS]forecast[ARGS]{"city": "Oslo"}' in prompt
    assert "<tool_call>" not in prompt


def test_an_unknown_format_is_refused(talker):
    with pytest.raises(trelliq.ArgumentError, match="tool_format must be one of hermes, qwen_xml"):
        talker(tool_format="xml")


def test_a_model_without_a_template_loads_and_says_why_it_cant_chat(talker):
    model = talker(source="")
    with pytest.raises(trelliq.CheckpointError, match="no chat template"):
        model.plan()


def test_tools_that_the_template_fails_on_are_described_for_it(talker):
    walk = "{% for t in tools or [] %}{% for p in t.function.parameters.properties.values() %}{{ p.type + ' ' }}"
    model = talker(source=walk + "{% endfor %}{% endfor %}" + template(calls_in("hermes")))
    assert model.prompt(user("Hi"), tools=LISTED).startswith("string integer <|im_start|>tools")
    untyped = Tool(name="f", parameters={"properties": {"x": {"enum": [1]}}})
    assert '{"x": {"enum": [1]}}' in model.prompt(user("Hi"), tools=[untyped])


def test_special_markers_reach_the_parser_and_other_special_tokens_nobody(talker):
    script = ["[THINK]", "Hm.", "[/THINK]", "Wait", "<|im_start|>", "[TOOL_CALLS]", "forecast", "[ARGS]"]
    model = talker("mistral", special=True, script=[*script, '{"city": "Oslo", "days": 3}'])
    assert model.reply() == Read("Wait", "Hm.", [FORECAST])
    assert model.reply(tool_choice="none").calls == []


def test_a_formats_own_token_ends_the_reply(talker):
    script = ["<|tool_call>", "call:clock{}", "<tool_call|>", "<|tool_response>", "Noon"]
    assert talker("gemma4", special=True, script=script).reply() == Read(calls=[("clock", {})])


def test_reasoning_that_the_template_opens(talker):
    model = talker(source=template(opening="<think>\n"), script=["Hm.", "</think>", "Rain."])
    assert model.reply() == Read("Rain.", "Hm.")
    assert model.prompt(user("Hi"), thinking=False).endswith("<think>\n\n</think>")
    assert model.reply(thinking=False) == Read("Rain.")


def test_the_empty_line_after_reasoning_that_the_prompt_closes_is_dropped(talker):
    model = talker(source=template(opening="<think>\n"), script=["Hm.", "</think>", "Rain."])
    assert gathered(parts_of(model.plan(thinking=False).parser(), "\n\nRain.\n")) == Read("Rain.\n")


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({}, "/"),
        ({"thinking": True}, "True/"),
        ({"reasoning_effort": "low"}, "True/low"),
        ({"reasoning_effort": "refused"}, "True/"),
        ({"reasoning_effort": "none"}, "False/none"),
        ({"thinking": True, "template_vars": {"enable_thinking": False}}, "False/"),
    ],
)
def test_the_template_is_told_how_to_think(talker, fields, shown):
    source = "{{ raise_exception('No.') if reasoning_effort == 'refused' }}{{ enable_thinking }}/{{ reasoning_effort }}"
    assert talker(source=source).prompt(user("Hi"), **fields) == shown


SWITCHED_BY_EFFORT = "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'off' }}"
FUSSY = (
    "{% set level = reasoning_effort or 'xhigh' %}{{ raise_exception('No.') if level not in ['low', 'xhigh'] }}"
    "{{ 'off' if enable_thinking is false else level }}"
)
CLOSED_BY_DEFAULT = (
    "{{ raise_exception('No.') if reasoning_effort and reasoning_effort != 'high' }}"
    "<think>{{ '</think>' if not reasoning_effort }}"
)
ALWAYS_THINKING = "{{ reasoning_effort if reasoning_effort == 'low' else 'max' }}<think>"


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        (SWITCHED_BY_EFFORT, {None: "high", "minimal": "low", "medium": "high", "max": "high", "none": "off"}),
        (FUSSY, {None: "xhigh", "minimal": "low", "high": "xhigh", "none": "off"}),
        (FUSSY.replace("is false", "is none"), {None: "xhigh", "max": "xhigh", "medium": "low"}),
        (CLOSED_BY_DEFAULT, {None: "<think>", "low": "<think>", "none": "<think></think>"}),
        (ALWAYS_THINKING, {None: "max<think>", "low": "low<think>", "max": "max<think>"}),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(talker, source, shown):
    model = talker(source=source)
    fields = {effort: {"reasoning_effort": effort} if effort else {"thinking": True} for effort in shown}
    assert {effort: model.prompt(user("Hi"), **fields[effort]) for effort in shown} == shown


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [Tool(name="two words")]}, r"tools\[0\] must be 1 to 256 characters"),
        ({"tools": [Tool(name="f"), Tool(name="f")]}, "Two tools are named 'f'"),
        ({"tools": [Tool(name="f", parameters=[])]}, "JSON schema of an object"),
        ({"tools": [], "tool_choice": "required"}, "no tool to call"),
        ({"allowed_tools": ["guess"]}, "'guess', which is not among the tools"),
        ({"tool_choice": "any"}, "'auto', 'none' or 'required'"),
        ({"reasoning_budget": -1}, "reasoning_budget must be an integer"),
        ({"messages": []}, "non-empty list"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [7]}]},
            r"messages\[0\]\['tool_calls'\]\[0\] must be a call",
        ),
        ({"messages": [called("a")], "continue_final_message": True}, "text alone"),
        ({"tool_choice": "required", "options": {"token_healing": True}}, "token_healing can't be used"),
    ],
)
def test_a_mistake_is_named(talker, fields, words):
    with pytest.raises(trelliq.ArgumentError, match=words):
        talker().plan(**fields)
