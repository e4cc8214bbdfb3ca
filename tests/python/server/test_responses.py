"""Responses, with OpenAI's own client against real servers."""

import base64
import json
import ssl
from typing import Literal

import openai
import pydantic
import pytest

import scripted
from support import user
from trelliq._server.errors import Refusal
from trelliq._server.responses.items import ItemReference, MessageItem
from trelliq._server.responses.store import Store

_PATH = "/v1/responses"
_TOOLS = [{"type": "function", **tool["function"]} for tool in scripted.TOOLS]
_CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
_PARIS = ("get_weather", {"city": "Paris"})


def client_of(server):
    # Loading the certificates, which plain HTTP has no use for, would take longer than the request.
    http = openai.DefaultHttpxClient(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="unused", max_retries=0, http_client=http, _strict_response_validation=True
    )


def ask(server, given, stream=False, **fields):
    """The whole response. A stream goes through the client's own helper, and its events must add up to it."""
    # Off its script, the scripted model has ties.
    fields.setdefault("temperature", 0)
    with client_of(server) as client:
        if not stream:
            return client.responses.create(model="any", input=given, **fields)
        with client.responses.stream(model="any", input=given, **fields) as helper:
            events = list(helper)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert events[-1].type == f"response.{response.status}"
    for index, item in enumerate(response.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[-1].type) == ("response.output_item.added", "response.output_item.done")
        assert {event.item_id for event in own[1:-1]} == {item.id}
        deltas = "".join(event.delta for event in own if event.type.endswith(".delta"))
        assert deltas == text_of(own[-1].item) == text_of(item)
    return response


def text_of(item):
    if item.type.endswith("_call"):
        return item.arguments if item.type == "function_call" else item.input
    [part] = item.content or item.summary
    return part.text


def said(response):
    return [
        (item.name, json.loads(item.arguments)) if item.type == "function_call" else (item.type, text_of(item))
        for item in response.output
    ]


def results(response, output="Sunny"):
    calls = [item for item in response.output if item.type.endswith("_call")]
    return [{"type": f"{call.type}_output", "call_id": call.call_id, "output": output} for call in calls]


def count(server, given, **fields):
    answer = server.post(f"{_PATH}/input_tokens", {"input": given, **fields})
    assert answer.status == 200, answer.text
    return answer.json["input_tokens"]


@pytest.fixture
def image(fixtures):
    data = base64.b64encode((fixtures / "qwen3_5" / "image.png").read_bytes()).decode()
    return {"type": "input_image", "image_url": f"data:image/png;base64,{data}"}


def test_a_reply_and_its_usage(server, stream):
    reply = ask(server, "#split", stream, instructions="Be brief.", metadata={"run": "7"}, temperature=0.5)
    assert (said(reply), reply.status, reply.model) == ([("message", scripted.SPLIT)], "completed", "scripted")
    assert (reply.instructions, reply.metadata, reply.temperature) == ("Be brief.", {"run": "7"}, 0.5)
    items = [{"role": "developer", "content": "Be brief."}, *user([{"type": "input_text", "text": "#split"}])]
    with client_of(server) as client:
        counted = client.responses.input_tokens.count(input=items).input_tokens
    assert (reply.usage.input_tokens, reply.usage.output_tokens, reply.usage.total_tokens) == (counted, 5, counted + 5)


@pytest.mark.parametrize(
    ("cue", "expected"),
    [
        ("#preamble", [("message", scripted.PREAMBLE), _PARIS]),
        ("#ponder", [("reasoning", scripted.THOUGHT), _PARIS]),
        ("#parallel", [_PARIS, ("get_time", {"zone": "CET"})]),
    ],
)
def test_a_tool_round_trip_in_each_way(server, stream, cue, expected):
    reply = ask(server, cue, stream, tools=_TOOLS)
    assert said(reply) == expected
    references = [{"type": "item_reference", "id": item.id} for item in reply.output]
    lasts = [
        ask(server, [*user(cue), *reply.output, *results(reply)], stream, tools=_TOOLS, store=False),
        ask(server, [*user(cue), *references, *results(reply)], stream, tools=_TOOLS),
        ask(server, results(reply), stream, tools=_TOOLS, previous_response_id=reply.id),
    ]
    for last in lasts:
        assert last.output_text == scripted.AFTER_RESULT
        assert last.usage.input_tokens == lasts[0].usage.input_tokens
        assert last.usage.input_tokens_details.cached_tokens > reply.usage.input_tokens - 65


def test_reasoning_both_ways(server, stream):
    reply = ask(server, "#think", stream, include=["reasoning.encrypted_content"])
    assert said(reply) == [("reasoning", scripted.THOUGHT), ("message", scripted.ANSWER)]
    assert reply.usage.output_tokens_details.reasoning_tokens == 2
    summary = ask(server, "#think", stream, reasoning={"summary": "auto"}).output[0].to_dict()["summary"]
    assert summary == [{"type": "summary_text", "text": scripted.THOUGHT}]
    assert said(ask(server, "#think", stream, reasoning={"effort": "none"})) == [("message", scripted.PLAIN)]
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    assert said(ask(server, [update, *user("#think")], stream)) == [("message", scripted.PLAIN)]

    def with_reasoning(**fields):
        return count(server, [*user("A"), {"type": "reasoning", **fields}, reply.output[1].to_dict(), *user("B")])

    thought = reply.output[0].to_dict()
    # A token for each byte, and two for the markers.
    expected = with_reasoning(encrypted_content="someone else's") + len(scripted.THOUGHT) + 2
    assert with_reasoning(content=thought["content"]) == expected
    assert with_reasoning(encrypted_content=thought["encrypted_content"]) == expected
    assert with_reasoning(summary=summary) == expected


@pytest.mark.parametrize(
    ("cue", "fields", "names"),
    [
        ("Hello", {"tool_choice": {"type": "function", "name": "get_time"}}, ["get_time"]),
        ("#parallel", {"tool_choice": "required"}, ["get_weather", "get_time"]),
        ("#parallel", {"parallel_tool_calls": False}, ["get_weather"]),
        ("#call", {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": _TOOLS[1:]}}, ["get_time"]),
        ("#call", {"tool_choice": "none"}, []),
    ],
)
def test_tool_choice(server, cue, fields, names):
    reply = ask(server, cue, tools=_TOOLS, **fields)
    assert [item.name for item in reply.output if item.type == "function_call"] == names


def test_functions_are_strict_if_they_can_be(server):
    rome = _TOOLS[0] | {"parameters": _CITY | {"properties": {"city": {"const": "Rome"}}}}
    hard = _TOOLS[1] | {"parameters": {"type": "object", "properties": {"zone": {"$ref": "#/nowhere"}}}}
    assert said(ask(server, "#call", tools=[rome, hard])) == [("get_weather", {"city": "Rome"})]
    assert said(ask(server, "#call", tools=[rome | {"strict": False}, hard])) == [_PARIS]
    many = [hard | {"name": f"hard_{index}"} for index in range(20)]
    assert said(ask(server, "#call", tools=[*many, rome | {"strict": True}])) == [("get_weather", {"city": "Rome"})]
    with pytest.raises(openai.BadRequestError, match="get_time"):
        ask(server, "#call", tools=[rome, hard | {"strict": True}])


def test_a_custom_tool_in_a_namespace(server, stream):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    custom = {"type": "custom", "name": "patch", "format": grammar}
    tools = [{"type": "namespace", "name": "files", "description": "The disk.", "tools": [custom]}]
    reply = ask(server, "Hello", stream, tools=tools, tool_choice="required")
    [call] = reply.output
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "files", "patch", "Paris")
    last = ask(server, results(reply), stream, tools=tools, previous_response_id=reply.id)
    assert last.output_text == scripted.AFTER_RESULT
    plain = {"type": "function_call", "call_id": call.call_id, "name": "files__patch", "arguments": '{"input":"Paris"}'}
    assert last.usage.input_tokens == count(server, [*user("Hello"), plain, *results(reply)], tools=tools)


def test_results_that_lack_an_id_or_cannot_be_read(server):
    def with_result(**fields):
        call = {"type": "function_call", "call_id": "a", "name": "listen"}
        return count(server, [*user("Hello"), call, {"type": "function_call_output", **fields}])

    assert with_result(output="Rain") == with_result(call_id="a", output="Rain")
    for kind in ("input_file", "input_audio"):
        note = f"[The tool gave an {kind}, which this model can't read.]"
        assert with_result(output=[{"type": kind, "file_id": "b"}]) == with_result(output=note)


def test_prewarming_only_caches(server, stream):
    words = f"{stream} " * 50
    warm = ask(server, words, stream, prompt_cache_options={"prewarm": True})
    assert (warm.status, warm.output, warm.usage.output_tokens) == ("completed", [], 0)
    assert ask(server, words, stream).usage.input_tokens_details.cached_tokens > warm.usage.input_tokens - 65


def test_what_codex_sends(server):
    tools = [{"type": "namespace", "name": "functions", "description": "", "tools": _TOOLS}]
    body = {
        "model": "gpt-5",
        "input": [
            {"type": "additional_tools", "id": "at_1", "role": "developer", "tools": tools},
            {"type": "message", "id": "msg_1", "role": "developer", "content": [{"type": "input_text", "text": "Go."}]},
            {"type": "message", "id": "msg_2", "role": "user", "content": [{"type": "input_text", "text": "#call"}]},
        ],
        "tools": [{"type": "web_search", "external_web_access": False}],
        "parallel_tool_calls": False,
        "reasoning": {"effort": "low", "context": "all_turns"},
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "key",
        "store": False,
        "stream": True,
    }
    *_, done, last = server.post(_PATH, body).events
    assert (done["item"]["namespace"], done["item"]["name"]) == ("functions", "get_weather")
    assert last["type"] == "response.completed"


def test_a_reply_that_is_cut_off(server, stream):
    reply = ask(server, "#endless", stream, max_output_tokens=3)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (reply.output_text, reply.output[0].status, reply.max_output_tokens) == ("tick tock tick ", "incomplete", 3)
    reply = ask(server, "#call", stream, tools=_TOOLS, max_output_tokens=4)
    assert (reply.output[0].status, reply.output[0].arguments) == ("incomplete", '{"city": "Par')
    assert ask(server, results(reply), stream, previous_response_id=reply.id).output_text == scripted.AFTER_RESULT


def test_structured_output(server):
    class Place(pydantic.BaseModel):
        city: Literal["Rome"]

    with client_of(server) as client:
        assert client.responses.parse(model="any", input="Hello", text_format=Place).output_parsed.city == "Rome"
    assert isinstance(json.loads(ask(server, "Hello", text={"format": {"type": "json_object"}}).output_text), dict)


def test_logprobs_are_those_of_the_message(server, austen_server, stream):
    reply = ask(server, "#think", stream, include=["message.output_text.logprobs"])
    assert [entry.token for entry in reply.output[1].content[0].logprobs] == ["\n\nThe", " answer", " is 42", "."]
    chat = austen_server.chat("Who?", max_tokens=5, temperature=0, top_logprobs=2).json["choices"][0]["logprobs"]
    entries = ask(austen_server, "Who?", stream, max_output_tokens=5, top_logprobs=2)
    entries = entries.output[0].content[0].logprobs
    assert [entry.logprob for entry in entries] == pytest.approx([entry["logprob"] for entry in chat["content"]])
    assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_stored_responses(server):
    first = ask(server, "A", instructions="Only for now.")
    second = ask(server, "B", previous_response_id=first.id)
    with client_of(server) as client:
        assert client.responses.retrieve(first.id) == first
        client.responses.delete(first.id)
        for missing in (first.id, ask(server, "A", store=False).id):
            with pytest.raises(openai.NotFoundError):
                client.responses.retrieve(missing)
            with pytest.raises(openai.BadRequestError, match=missing) as caught:
                ask(server, "B", previous_response_id=missing)
            assert caught.value.code == "previous_response_not_found"
    server.post(_PATH, {"input": [{"id": first.output[0].id}]}).refuses(404, first.output[0].id)
    plain = {"role": "assistant", "content": scripted.PLAIN}
    whole = [*user("A"), plain, *user("B"), plain, *user("C")]
    assert count(server, "C", previous_response_id=second.id) == count(server, whole)


def test_the_store_forgets_what_was_used_longest_ago():
    store = Store(50_000)

    def add(name, size):
        item = {"id": f"msg_{name}", "role": "assistant", "content": "x" * size}
        store.add(name, name, [MessageItem(role="user", content="x" * size)], [item])

    add("a", 10_000)
    add("b", 10_000)
    assert len(store.conversation("a", [])) == 2
    add("c", 10_000)
    add("huge", 20_000)
    assert [store.get(name) for name in "ac"] == ["a", "c"]
    for name in ("b", "huge"):
        with pytest.raises(Refusal, match="isn't stored"):
            store.get(name)
        with pytest.raises(Refusal, match="isn't stored"):
            store.conversation(None, [ItemReference(type="item_reference", id=f"msg_{name}")])
    with pytest.raises(Refusal, match="refers to more than 50,000 bytes"):
        store.conversation(None, [ItemReference(type="item_reference", id="msg_a")] * 6)


def test_a_long_prompt_fails_as_codex_expects(austen_server, stream):
    words = "Elizabeth " * 1100
    with pytest.raises(openai.APIError, match=rf"{count(austen_server, words)} tokens.* 1024") as caught:
        ask(austen_server, words, stream)
    assert caught.value.code == "context_length_exceeded"
    last = austen_server.post(_PATH, {"input": words, "stream": True}).events[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


def test_a_failure_in_a_stream_ends_the_response(server):
    # No token is left to draw, which shows only in a step.
    hopeless = {"regex_pattern": "ab", "banned_strings": ["b"]}
    *_, error, last = server.post(_PATH, {"input": "Hello", "stream": True, **hopeless}).events
    assert (error["type"], last["type"], last["response"]["status"]) == ("error", "response.failed", "failed")
    assert last["response"]["error"] == {"code": "invalid_prompt", "message": error["message"]}
    with pytest.raises(openai.APIError) as caught:
        ask(server, "Hello", True, extra_body=hopeless)
    assert error["message"] in caught.value.message


def test_images_give_the_reply_of_a_chat(seeing_server, fixtures, image, stream):
    question = json.loads((fixtures / "qwen3_5" / "image.json").read_text())["question"]
    parts = [{"type": "image_url", "image_url": {"url": image["image_url"]}}, {"type": "text", "text": question}]
    chat = seeing_server.chat(user(parts), temperature=0, max_tokens=8, reasoning_effort="none").json
    given = user([image, {"type": "input_text", "text": question}])
    reply = ask(seeing_server, given, stream, max_output_tokens=8, reasoning={"effort": "none"})
    assert said(reply) == [("message", chat["choices"][0]["message"]["content"])]
    assert (
        reply.usage.input_tokens
        == chat["usage"]["prompt_tokens"]
        == count(seeing_server, given, reasoning={"effort": "none"})
    )


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": []}, "no message"),
        ({"input": [{"type": "computer_call"}]}, "computer_call"),
        ({"input": [{"type": "function_call", "name": "look"}]}, "call_id"),
        ({"input": user([{"type": "input_file", "file_id": "a"}])}, "input_file"),
        ({"input": user([{"type": "input_image", "file_id": "a"}])}, "image_url"),
        ({"input": [{"type": "configuration_update", "tools": {"add": _TOOLS}}]}, "on the request itself"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [*_TOOLS, {"type": "file_search"}]}, "file_search"),
        ({"tools": scripted.TOOLS}, "tools[0].name"),
        ({"tools": [{"type": "namespace", "name": "a", "tools": _TOOLS}, _TOOLS[1] | {"name": "a__get_time"}]}, "Two"),
        ({"tools": _TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "needs a schema"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
    ],
)
def test_refusals(server, fields, words):
    server.post(_PATH, {"input": "Hello", **fields}).refuses(400, words)


def test_a_number_too_large_to_repeat(server):
    assert server.post(_PATH, b'{"input": "Hello", "metadata": {"size": 1e999}}').json["status"] == "completed"


@pytest.mark.parametrize("name", ["austen_server", "seeing_server", "hub_server"])
def test_a_forced_call_on_a_real_model(request, name, stream):
    server = request.getfixturevalue(name)
    content = [request.getfixturevalue("image")] * (name == "seeing_server") + [{"type": "input_text", "text": "Rome"}]
    tool = {"type": "function", "name": "look", "parameters": _CITY}
    fields = {"tools": [tool], "reasoning": {"effort": "none"}}
    reply = ask(server, user(content), stream, tool_choice={"type": "function", "name": "look"}, **fields)
    assert said(reply) in ([("look", {"city": "Paris"})], [("look", {"city": "Rome"})])
    last = ask(server, results(reply, content), stream, previous_response_id=reply.id, max_output_tokens=2, **fields)
    assert last.usage.output_tokens > 0
    assert last.usage.input_tokens_details.cached_tokens > max(reply.usage.input_tokens - 129, 0)
