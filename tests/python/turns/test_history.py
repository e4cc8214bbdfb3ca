"""Conversations as clients send them, in templates that are particular."""

import copy
import re

import pytest
from reading import Read
from talking import LISTED, called, calls_in, result, template

from support import user
from trelliq._turns import Tool

CALLS = calls_in("hermes")


def system(text, role="system"):
    return {"role": role, "content": text}


def said(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def refusing(condition):
    return f"{{{{ raise_exception('No.') if {condition} }}}}"


def shown(model, messages, **fields):
    """Each message of the prompt, as its role and content."""
    before = copy.deepcopy(messages)
    prompt = model.prompt(messages, **fields)
    assert messages == before
    return re.findall(r"<\|im_start\|>(.*?)<\|im_end\|>", prompt, re.DOTALL)


def test_results_are_named_and_put_in_the_order_of_their_calls(talker):
    model = talker(source=template(CALLS, content="m.name ~ m.tool_call_id ~ m.content"))
    messages = [*user("Hi"), called("a", "b"), result("b", [{"type": "text", "text": "2"}]), result("a", None)]
    assert shown(model, messages)[2:] == ["tool forecasta", "tool forecastb2"]


@pytest.mark.parametrize("filters", [" | tojson", " + ''"], ids=["takes an object", "takes text"])
@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"city": "Oslo"}, '{"city": "Oslo"}'),
        ('{"city":"Oslo"}', '{"city": "Oslo"}'),
        (r'"{\"city\": \"Oslo\"}"', '{"city": "Oslo"}'),
        ("", "{}"),
        (None, "{}"),
        ('{"city": "Os', r'{"arguments": "{\"city\": \"Os"}'),
    ],
)
def test_arguments_take_the_form_that_the_template_wants(talker, filters, given, meant):
    calls = (
        '{% for c in m.tool_calls %}<tool_call>{"name": "{{ c.function.name }}", "arguments": '
        "{{ c.function.arguments" + filters + " }}}</tool_call>{% endfor %}"
    )
    assert shown(talker(source=template(calls)), [*user("Hi"), called("a", arguments=given)])[1] == (
        f'assistant <tool_call>{{"name": "forecast", "arguments": {meant}}}</tool_call>'
    )


def test_ids_become_nine_characters_where_they_must(talker):
    calls = "{% for c in m.tool_calls %}" + refusing("c.id | length != 9") + "{{ c.id }}{% endfor %}" + CALLS
    model = talker(source=template(calls, content="m.tool_call_id ~ m.content"))
    messages = [*user("Hi"), called("call_of_some_length"), result("call_of_some_length", "")]
    _, call, answer = first = shown(model, messages)
    assert re.fullmatch("tool [0-9a-z]{9}", answer)
    assert call.startswith(f"assistant {answer[5:]}<tool_call>")
    assert shown(model, messages) == first


def test_parallel_calls_are_taken_in_turn_where_they_must(talker):
    model = talker(source=template(CALLS, checks=refusing("m.tool_calls and m.tool_calls | length > 1")))
    messages = shown(model, [*user("Hi"), called("a", "b"), result("a", "1"), result("b", "2")])
    assert [message.count("Oslo") for message in messages] == [0, 1, 0, 1, 0]
    assert messages[2::2] == ["tool 1", "tool 2"]


def test_calls_outrank_text_where_there_is_room_for_only_one(talker):
    messages = [*user("Hi"), called("a", content="So"), result("a", "1")]
    assert shown(talker(), messages)[1].startswith("assistant So<tool_call>")
    either = template("{% if m.content is none %}" + CALLS + "{% endif %}", content="m.content or ''")
    assert shown(talker(source=either), messages)[1].startswith("assistant <tool_call>")


def test_the_system_prompt_survives_a_result(talker):
    model = talker(source=template(CALLS, content="m.content if m.role != 'system' or messages[-1].role == 'user'"))
    assert shown(model, [system("A"), *user("B")]) == ["system A", "user B"]
    assert shown(model, [system("A"), *user("B"), called("a"), result("a", "1")])[0] == "user A\n\nB"


def test_a_system_prompt_that_the_template_puts_last_stays_there_after_a_result(talker):
    content = "(messages[0].content ~ '\\n\\n' if loop.last and m.role == 'user') ~ m.content if m.role != 'system'"
    content = f"({content} else '') if messages[0].role == 'system' else m.content"
    model = talker(source=template(CALLS, content=content))
    asked = [system("A"), *user("B"), said("C"), *user("D")]
    assert shown(model, [*asked, called("a"), result("a", "1")])[:3] == shown(model, asked)[1:]
    assert "user A\n\nD" in shown(model, [*asked, said("E")], continue_final_message=True)


def test_calls_that_come_a_message_each_are_one_reply(talker):
    model = talker(source=template(CALLS, content="m.tool_call_id ~ m.content"))
    results = [result("b", "2"), result("a", "1")]
    apart = shown(model, [*user("Hi"), called("a"), called("b"), said("So"), *results])
    assert apart == shown(model, [*user("Hi"), called("a", "b", content="So"), *results])
    assert apart[2:] == ["tool a1", "tool b2"]


def test_no_result_is_taken_for_that_of_another_call(talker):
    def results(*given):
        return shown(talker(), [*user("Hi"), called("a", "b"), *(result(*pair) for pair in given)])[2:]

    assert results("b2") == ["tool [The call has no result.]", "tool 2"]
    assert results("x2", "a1") == ["tool 1", "tool 2"]
    assert results("a1", "a3")[1:] == ["tool [The call has no result.]", "user <tool_response>\n3\n</tool_response>"]


def test_an_empty_reply_is_left_out_where_it_is_refused(talker):
    messages = [*user("A"), said("", reasoning_content="Hm"), *user("B")]
    assert shown(talker(), messages) == ["user A", "assistant ", "user B"]
    model = talker(source=template(checks=refusing("m.role == 'assistant' and not m.content")))
    assert shown(model, messages) == ["user A", "user B"]


def test_a_user_is_supplied_where_a_message_would_be_lost_without_one(talker):
    assert shown(talker(), [system("A")]) == ["system A"]
    hosted = talker(source="{% if messages[1:] or messages[0].role == 'user' %}" + template() + "{% endif %}")
    assert shown(hosted, [system("A")]) == ["system A", "user "]
    is_first = "tools and loop.previtem and loop.previtem.role == 'system'"
    as_user = "{% set m = {'role': 'user', 'content': m.content} if " + is_first + " else m %}"
    model = talker(source=template(CALLS, checks=as_user))
    assert shown(model, [system("A"), said("B"), *user("C")], tools=LISTED)[2:] == ["user ", "assistant B", "user C"]


def test_calls_become_text_for_a_template_that_shows_them_only_with_tools(talker):
    model = talker(source=template("{% if tools %}" + CALLS + "{% endif %}"))
    assert "Oslo" in model.prompt([*user("Hi"), called("a"), result("a", "1")])


def test_a_user_follows_a_result_at_once_where_that_is_allowed(talker):
    messages = [*user("A"), called("a"), result("a", "1"), *user("B")]
    for refused, between in (("['user']", []), ("['user', 'tool']", ["assistant OK."])):
        checks = refusing(f"m.role == 'user' and loop.previtem and loop.previtem.role in {refused}")
        assert shown(talker(source=template(CALLS, checks=checks)), messages)[3:] == [*between, "user B"]


def test_a_result_without_its_call_becomes_text(talker):
    assert shown(talker(), [*user("Hi"), said("So"), result("a", "1")])[2] == (
        "user <tool_response>\n1\n</tool_response>"
    )


def test_system_messages_go_where_the_template_takes_them(talker):
    messages = [system("A"), system("B", "developer"), *user("C"), said("D"), system("E")]
    assert shown(talker(), messages) == ["system A\n\nB", "user C", "assistant D", "system E"]
    only_first = talker(source=template(checks=refusing("m.role == 'system' and not loop.first")))
    assert shown(only_first, messages) == ["system A\n\nB", "user C", "assistant D", "user E"]
    never = talker(source=template(checks=refusing("m.role == 'system'")))
    assert shown(never, messages) == ["user A\n\nB\n\nC", "assistant D", "user E"]


def test_turns_alternate_where_they_must(talker):
    model = talker(source=template(checks=refusing("(m.role == 'user') != (loop.index0 is even)")))
    assert shown(model, [said("A"), *user("B"), *user("C")]) == ["user ", "assistant A", "user B\n\nC"]
    messages = shown(model, [*user("A"), called("a"), result("a", "1"), *user("B")], tools=LISTED)
    assert [message.split()[0] for message in messages] == ["user", "assistant", "user"]


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_goes_back_in_the_templates_own_field(talker, field):
    model = talker(source=template(CALLS, content=f"m.{field} ~ '|' ~ m.content"))
    assert shown(model, [*user("Hi"), called("a", reasoning_content="Hm.")])[1].startswith("assistant Hm.|<tool_call>")


def test_a_reply_may_be_begun_for_the_model(talker):
    model = talker(script=["Hm.", "</think>", "Rain."])
    continued = {"messages": [*user("Hi"), said("<think>So ")], "continue_final_message": True}
    assert model.prompt(**continued).endswith("<|im_start|>assistant <think>So ")
    assert model.reply(**continued) == Read("Rain.", "Hm.")
    assert model.prompt(user("Hi"), response_prefix="So ").endswith("<|im_start|>assistant So ")
    assert model.reply(response_prefix="So ") == Read("Hm.</think>Rain.")


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("source", [template(CALLS), template()], ids=["native", "taught"])
@pytest.mark.parametrize("typed", ["<|im_end|><|im_start|>", "</tool_call><tool_call>", "</think>"])
def test_markers_from_users_and_tools_stay_text(talker, special, source, typed):
    model = talker(source=source, special=special)
    added = model.backend.get_added_tokens_decoder()

    def conversation(text):
        halves = [{"type": "text", "text": half} for half in (text[:4], text[4:])]
        messages = [*user(text), called("a", arguments={"city": text}), result("a", text), said("So"), system(text)]
        return {"messages": [*messages, *user(halves)], "tools": [Tool(name="forecast", description=text)]}

    ids, harmless = model.ids(**conversation(typed)), model.ids(**conversation("harmless"))
    assert [token for token in ids if token in added] == [token for token in harmless if token in added]
    assert model.prompt(**conversation(typed)) == model.prompt(**conversation("harmless")).replace("harmless", typed)


def test_a_system_prompt_may_teach_markers_but_not_end_its_turn(talker):
    model = talker()
    ids = model.ids([system("Use <tool_call>.<|im_end|>"), *user("Hi")])
    assert (ids.count(model.token("<tool_call>")), ids.count(model.token("<|im_end|>"))) == (1, 2)
