"""Calls that go wrong, and reasoning that begins or ends in odd places."""

import pytest
from reading import Read, gathered, parser, parts_of, read
from spellings import CLOCK, FORECAST, SPELLINGS

CALL = SPELLINGS["hermes"].one


def hermes(arguments):
    return f'<tool_call>\n{{"name": "forecast", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "Calls go between <tool_call> and </tool_call>."),
        ("hermes", "<tool_call>{not JSON}</tool_call>"),
        ("hermes", '<tool_call>{"arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": 7, "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "forecast", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "forecast", "city": "Oslo"}</tool_call>'),
        ("qwen_xml", "Write <function=forecast> to call it."),
        ("glm", "<tool_call> is the marker."),
        ("glm", "<tool_call>forecast<b>"),
        ("mistral", "[TOOL_CALLS]forecast[ARGS]Oslo"),
        ("gemma4", "<|tool_call>call:forecast(city)"),
        ("llama3", '{"name": "Ada", "parameters": {}}'),
        ("llama3", '{"name": "forecast", "age": 36}'),
        ("llama3", '{"name": "forecast"}'),
        ("llama3", '{"city": "Oslo"}'),
        ("llama3", "Send " + SPELLINGS["llama3"].one),
    ],
)
def test_what_is_no_call_stays_text(name, text):
    assert read(name, text) == Read(text)


def test_a_call_may_follow_a_false_start():
    assert read("hermes", "<tool_call>{?}\n" + CALL) == Read("<tool_call>{?}", calls=[FORECAST])


def test_text_may_come_between_calls():
    text = f"{CALL}\nAnd then:\n{SPELLINGS['hermes'].clock}\nDone."
    assert read("hermes", text) == Read("And then:Done.", calls=[FORECAST, CLOCK])


def test_an_unknown_tool_is_passed_on():
    assert read("hermes", CALL.replace("forecast", "guess")).calls == [("guess", FORECAST[1])]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('{"a": "one\ntwo\t"}', {"a": "one\ntwo\t"}),
        (r'{"a": "\d+ \u12 it\'s \u00e9 \ud83d\ude42"}', {"a": "\\d+ \\u12 it's é 🙂"}),
        ("{'a': True, 'b': None, 'c': 'a \"b\"'}", {"a": True, "b": None, "c": 'a "b"'}),
        ('{, "a": [1, 2,], "b": 1e3,}', {"a": [1, 2], "b": 1000.0}),
        ('{"a": "</tool_call>"}', {"a": "</tool_call>"}),
        (r'{"a": "\ud83d \ude42\ud83d"}', {"a": "\ufffd \ufffd\ufffd"}),
        ("null", {}),
    ],
)
def test_json_is_mended(written, meant):
    assert read("hermes", hermes(written)) == Read(calls=[("forecast", meant)])


@pytest.mark.parametrize(
    ("name", "right", "written"),
    [
        ("hermes", "}}", "}}}"),
        ("hermes", '{"name"', '{{"name"'),
        ("llama3", '"name"', '"type": "function", "function"'),
        ("qwen_xml", "3\n</parameter>", "3"),
    ],
)
def test_a_common_slip_is_still_the_call(name, right, written):
    assert right in SPELLINGS[name].one
    assert read(name, SPELLINGS[name].one.replace(right, written) + "\n") == Read(calls=[FORECAST])


def test_a_call_that_goes_wrong_is_closed_and_the_rest_is_text():
    result = read("hermes", hermes('{"city": "Oslo", "days": [1, many]}'))
    assert result.calls == [("forecast", {"city": "Oslo", "days": [1]})]
    assert result.text == ", many]}}\n</tool_call>"


def test_deep_nesting_is_no_crash():
    [(_, arguments)] = read("hermes", hermes('{"a": ' + "[" * 2000)).calls
    assert list(arguments) == ["a"]


def test_a_value_may_mention_its_closing_tag():
    city = "a\n</parameter> b </function>\n</tool_call>\n"
    text = SPELLINGS["qwen_xml"].one.replace("Oslo", city)
    assert read("qwen_xml", text) == Read(calls=[("forecast", {"city": city, "days": 3})])


@pytest.mark.parametrize(
    ("place", "text", "expected"),
    [
        ("reasoning", "\nHm.\n</think>\n\n Rain.", Read(" Rain.", "Hm.")),
        ("reasoning", "Hm, and so", Read(reasoning="Hm, and so")),
        ("reasoning", "Hm.</think>Say </think>.", Read("Say </think>.", "Hm.")),
        ("start", "\n<think>\n\n</think>\n\nRain.", Read("Rain.")),
        ("start", "<thin", Read("<thin")),
        ("text", "<think>Hm.</think>", Read("<think>Hm.</think>")),
        ("reasoning", f"Try {CALL}? No.</think>Rain.", Read("Rain.", f"Try {CALL}? No.")),
        ("reasoning", f"Try {CALL}? No", Read(reasoning=f"Try {CALL}? No")),
        ("reasoning", f"Hm.\n{CALL}", Read(reasoning="Hm.", calls=[FORECAST])),
        ("reasoning", f"Hm.\n{CALL[:-20]}", Read(reasoning=f"Hm.\n{CALL[:-20]}")),
    ],
)
def test_where_reasoning_begins_and_ends(place, text, expected):
    assert read("hermes", text, place=place) == expected


def test_a_call_inside_an_enforced_answer_is_text():
    assert read("hermes", f"[{CALL}]", calls_only_first=True) == Read(f"[{CALL}]")
    assert read("hermes", CALL, calls_only_first=True) == Read(calls=[FORECAST])


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "gemma4"])
def test_a_long_reply_is_not_read_again_with_each_piece(name):
    value = "if a < b:\n" * 300
    text = "\n" * 300 + value + SPELLINGS[name].one.replace("Oslo", value)
    reader = parser(name)

    def pieces():
        for at in range(0, len(text), 4):
            yield text[at : at + 4]
            assert len(reader._reader.text) < 64

    assert gathered(parts_of(reader, pieces())).calls[0][1]["city"] == value
