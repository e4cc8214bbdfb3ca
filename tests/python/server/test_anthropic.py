"""Anthropic's own client, against real servers."""

import base64
import json
import ssl
from typing import Literal

import anthropic
import pydantic
import pytest

import scripted
from serving import Server
from support import user

_PATH = "/v1/messages"
_TOOLS = [
    {"name": function["name"], "description": function["description"], "input_schema": function["parameters"]}
    for function in (tool["function"] for tool in scripted.TOOLS)
]
_CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
_WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
_CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "get_weather", "input": {}}]}


def client_of(server):
    # Loading the certificates, which plain HTTP has no use for, would take longer than the request.
    http = anthropic.DefaultHttpxClient(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    return anthropic.Anthropic(
        base_url=server.url, api_key="unused", max_retries=0, http_client=http, _strict_response_validation=True
    )


def ask(server, messages, stream=False, **fields):
    """The whole message, which for a stream the client's own helper puts together."""
    messages = user(messages) if isinstance(messages, str) else messages
    fields = {"model": "any", "messages": messages, "max_tokens": 200, **fields}
    # Off its script, the scripted model has ties.
    fields["extra_body"] = {"temperature": 0} | fields.get("extra_body", {})
    with client_of(server) as client:
        if not stream:
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as events:
            return events.get_final_message()


def said(message):
    return [
        (block.name, block.input) if block.type == "tool_use" else (block.type, getattr(block, block.type))
        for block in message.content
    ]


def answered(messages, reply, content="Sunny"):
    calls = [block for block in reply.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": content} for call in calls]
    return [*messages, {"role": "assistant", "content": reply.content}, *user(results)]


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def count(server, messages, **fields):
    answer = server.post(f"{_PATH}/count_tokens", {"messages": messages, **fields})
    assert answer.status == 200, answer.text
    return answer.json["input_tokens"]


def text(words):
    return {"type": "text", "text": words}


def result(content, **fields):
    return [*user("Hello"), _CALL, *user([{"type": "tool_result", "tool_use_id": "a", "content": content, **fields}])]


@pytest.fixture
def image(fixtures):
    data = base64.b64encode((fixtures / "qwen3_5" / "image.png").read_bytes()).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def test_a_reply_and_its_usage(server, stream):
    reply = ask(server, "#split", stream, system="Be brief.")
    assert (said(reply), reply.stop_reason, reply.stop_sequence) == ([("text", scripted.SPLIT)], "end_turn", None)
    assert (reply.model, reply.usage.output_tokens) == ("scripted", 5)
    with client_of(server) as client:
        counted = client.messages.count_tokens(model="any", messages=user("#split"), system=[text("Be brief.")])
    assert counted.input_tokens == prompt_tokens(reply)


@pytest.mark.parametrize(
    ("cue", "expected"),
    [
        ("#call", []),
        ("#preamble", [("text", scripted.PREAMBLE)]),
        ("#ponder", [("thinking", scripted.THOUGHT)]),
        ("#parallel", []),
    ],
)
def test_a_tool_round_trip(server, stream, cue, expected):
    fields = {"tools": _TOOLS, "thinking": {"type": "adaptive"}}
    calls = [("get_weather", {"city": "Paris"}), *[("get_time", {"zone": "CET"})] * (cue == "#parallel")]
    reply = ask(server, cue, stream, **fields)
    assert (said(reply), reply.stop_reason) == (expected + calls, "tool_use")
    last = ask(server, answered(user(cue), reply), stream, **fields)
    assert (said(last), last.stop_reason) == ([("text", scripted.AFTER_RESULT)], "end_turn")
    assert last.usage.cache_read_input_tokens > prompt_tokens(reply) - 65


def test_the_events_of_a_stream(server):
    body = {"messages": user("#ponder"), "tools": _TOOLS, "thinking": {"type": "adaptive"}, "stream": True}
    answer = server.post(_PATH, body)
    events = answer.events
    names = [line.removeprefix("event: ") for line in answer.text.split("\n") if line.startswith("event: ")]
    assert names == [event["type"] for event in events]
    steps = dict.fromkeys((event.get("delta", {}).get("type", event["type"]), event.get("index")) for event in events)
    assert list(steps) == [
        ("message_start", None),
        *((step, 0) for step in ("content_block_start", "thinking_delta", "signature_delta", "content_block_stop")),
        *((step, 1) for step in ("content_block_start", "input_json_delta", "content_block_stop")),
        ("message_delta", None),
        ("message_stop", None),
    ]
    # Some clients read the prompt's counts only at the start.
    again = server.post(_PATH, body).events
    assert again[0]["message"]["usage"] == again[-2]["usage"] | {"output_tokens": 0}
    assert again[0]["message"]["usage"]["cache_read_input_tokens"] > 0


@pytest.mark.parametrize(
    ("cue", "choice", "names"),
    [
        ("Hello", {"type": "tool", "name": "get_time"}, ["get_time"]),
        ("#parallel", {"type": "any"}, ["get_weather", "get_time"]),
        ("#parallel", {"type": "auto", "disable_parallel_tool_use": True}, ["get_weather"]),
        ("#call", {"type": "none"}, []),
    ],
)
def test_tool_choice(server, cue, choice, names):
    reply = ask(server, cue, tools=_TOOLS, tool_choice=choice)
    assert [block.name for block in reply.content if block.type == "tool_use"] == names


def test_a_strict_tool_keeps_to_its_schema(server):
    schema = _CITY | {"properties": {"city": {"const": "Rome"}}}
    reply = ask(server, "#call", tools=[{"name": "get_weather", "input_schema": schema, "strict": True}])
    assert said(reply) == [("get_weather", {"city": "Rome"})]


def test_thinking_is_off_unless_asked_for(server, stream):
    for thinking in ({"type": "enabled", "budget_tokens": 1024}, {"type": "adaptive"}):
        reply = ask(server, "Hello", stream, thinking=thinking, output_config={"effort": "high"})
        assert said(reply) == [("thinking", scripted.THOUGHT), ("text", scripted.ANSWER)]
        assert reply.content[0].signature
    assert said(ask(server, "#think", stream)) == [("text", scripted.PLAIN)]
    assert said(ask(server, "#think", stream, thinking={"type": "disabled"})) == [("text", scripted.PLAIN)]
    cut = ask(server, "Hello", stream, thinking={"type": "enabled", "budget_tokens": 1})
    assert said(cut) == [("thinking", "Let me"), ("text", scripted.ANSWER)]


def test_the_ways_to_stop(server, austen_server, stream):
    reply = ask(server, "#stop", stream, stop_sequences=["never", "END"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("An ENTRY, the ", "stop_sequence", "END")
    reply = ask(server, "#endless", stream, max_tokens=3)
    assert (said(reply), reply.stop_reason) == ([("text", "tick tock tick ")], "max_tokens")
    reply = ask(server, "#call", stream, tools=_TOOLS, max_tokens=4)
    assert (said(reply), reply.stop_reason) == ([("get_weather", {})], "max_tokens")
    words = "a " * (1018 - count(austen_server, user("")))
    reply = ask(austen_server, words, stream, max_tokens=9000, extra_body={"ignore_eos": True})
    assert reply.stop_reason == "model_context_window_exceeded"
    assert prompt_tokens(reply) + reply.usage.output_tokens == 1024


def test_no_tokens_only_caches(server, stream):
    words = f"{stream}? " * 50
    warm = ask(server, words, stream, max_tokens=0, stop_sequences=["Hello"])
    assert (said(warm), warm.stop_reason, warm.usage.output_tokens) == ([], "max_tokens", 0)
    assert ask(server, words, stream).usage.input_tokens <= 64 < warm.usage.input_tokens


def test_a_prefill_is_continued(hub_server, stream):
    messages = [*user("Count to five."), {"role": "assistant", "content": "1, 2, 3,"}]
    assert said(ask(hub_server, messages, stream, max_tokens=2)) == [("text", " 4")]


def test_structured_output(server):
    class Place(pydantic.BaseModel):
        city: Literal["Rome"]

    with client_of(server) as client:
        reply = client.messages.parse(model="any", messages=user("Hello"), max_tokens=50, output_format=Place)
    assert reply.parsed_output == Place(city="Rome")


def test_blocks_reach_the_prompt_as_text(server):
    """The scripted model has a token for each byte, so a count shows what is in the prompt."""
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Rain."}}
    found = {"type": "search_result", "title": "News", "source": "paper", "content": [text("Snow.")]}
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}}
    picture = {"type": "image", "source": {"type": "base64", "data": ""}}
    hidden = {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "xyz"}, text("Hi")]}
    passing = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    for given, same in [
        (user([text("One"), text("two "), text("three")]), user("One\n\ntwo three")),
        ([*user("One"), *user("two"), {"role": "assistant", "content": ""}], user("One\n\ntwo")),
        (user([document, found]), user("Notes\n\nRain.\n\nNews\n\npaper\n\nSnow.")),
        (result([text("No city")], is_error=True), result("Error: No city")),
        (result("No city", status="failed"), result("Error: No city")),
        (result([pdf]), result("[The tool gave a PDF document, which this model can't read.]")),
        (result([picture]), result("[The tool gave an image, which this model can't read.]")),
        ([*user("A"), hidden, *user("B")], [*user("A"), {"role": "assistant", "content": "Hi"}, *user("B")]),
        ([passing, *user("A")], user("A")),
    ]:
        assert count(server, given) == count(server, same), given
    assert count(server, [*user("A"), passing]) > count(server, user("A"))


def test_tools_that_come_and_go(server):
    weather, time = _TOOLS
    deferred = [weather, time | {"defer_loading": True}]

    def changed(kind, tool):
        return [*user("Hello"), {"role": "system", "content": [{"type": kind, "tool": tool}]}]

    both, one = count(server, user("Hello"), tools=_TOOLS), count(server, user("Hello"), tools=[weather])
    by_name = {"type": "tool_reference", "name": "get_time"}
    assert count(server, user("Hello"), tools=[*deferred, _WEB_SEARCH]) == one < both
    assert count(server, user("Hello"), tools=[*deferred, {"type": "tool_search_tool_bm25_20251119"}]) == both
    assert count(server, changed("tool_addition", by_name), tools=deferred) == both
    assert count(server, changed("tool_removal", by_name), tools=_TOOLS) == one
    defined = changed("tool_addition", {"type": "tool_definition", "definition": time})
    assert count(server, defined, tools=[weather]) == both
    found = result([{"type": "tool_reference", "tool_name": "get_time"}])
    assert count(server, found, tools=deferred) == count(server, found, tools=_TOOLS)


def test_what_claude_code_sends(server):
    def send(stamp):
        cached = {"cache_control": {"type": "ephemeral"}}
        body = {
            "model": "claude-opus-5",
            "system": [text(f"x-anthropic-billing-header: cc_version=2; cch={stamp};"), text("Help. " * 50) | cached],
            "messages": [
                *user([text("<system-reminder>Be good.</system-reminder>"), text("#ponder")]),
                {"role": "system", "content": [text("# Environment") | cached], "output_config": {"effort": "medium"}},
            ],
            "tools": _TOOLS,
            "metadata": {"user_id": "{}"},
            "max_tokens": 128000,
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "stream": True,
        }
        return server.post(f"{_PATH}?beta=true", body, {"anthropic-beta": "claude-code-20250219"}).events[-2]

    assert send("1a2b3")["delta"]["stop_reason"] == "tool_use"
    assert send("4c5d6")["usage"]["input_tokens"] <= 64


def test_a_long_prompt_is_refused_in_anthropics_words(austen_server, stream):
    messages = user("Elizabeth " * 1100)
    expected = f"prompt is too long: {count(austen_server, messages)} tokens > 1023 maximum"
    with pytest.raises(anthropic.BadRequestError, match=expected):
        ask(austen_server, messages, stream)


def test_keys_and_missing_routes(scripted_folder):
    fields = {"model": "any", "messages": user("Hello"), "max_tokens": 50}
    with Server(scripted_folder, "--api-key", "right") as server, client_of(server) as client:
        with pytest.raises(anthropic.AuthenticationError) as caught:
            client.messages.create(**fields)
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "authentication_error")
        for key in ({"api_key": "right"}, {"auth_token": "right"}):
            assert said(client.with_options(**key).messages.create(**fields)) == [("text", scripted.PLAIN)]
        with pytest.raises(anthropic.NotFoundError) as caught:
            client.with_options(api_key="right").messages.batches.list()
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "not_found_error")


def test_a_failure_in_a_stream_is_an_error_event(server):
    # No token is left to draw, which shows only in a step.
    with pytest.raises(anthropic.APIStatusError, match="invalid_request_error") as caught:
        ask(server, "Hello", True, extra_body={"regex_pattern": "ab", "banned_strings": ["b"]})
    assert caught.value.status_code == 200


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": user([{"type": "container_upload"}])}, "container_upload"),
        ({"messages": user([{"type": "image", "source": {"type": "file", "file_id": "a"}}])}, "'file'"),
        ({"messages": user([{"type": "document", "source": {"type": "base64", "data": ""}}])}, "PDF"),
        ({"messages": user([{"type": "text"}])}, "messages[0].content[0]"),
        ({"messages": user([])}, "no content"),
        ({"messages": [*user("Hello"), _CALL]}, "tool_result"),
        ({"tools": [{"name": "look"}]}, "input_schema"),
        ({"tools": [_WEB_SEARCH]}, "web_search_20250305"),
        ({"tools": [*_TOOLS, {"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ({"tools": _TOOLS, "tool_choice": {"type": "tool"}}, "needs a name"),
        ({"tools": [*_TOOLS, _WEB_SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "web_search"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
        ({"max_tokens": -1}, "max_tokens"),
    ],
)
def test_refusals(server, fields, words):
    answer = server.post(_PATH, {"messages": user("Hello"), **fields})
    assert answer.refuses(400, words)["type"] == "invalid_request_error"
    assert answer.json["type"] == "error"


@pytest.mark.parametrize("name", ["austen_server", "seeing_server", "hub_server"])
def test_a_forced_call_on_a_real_model(request, name, stream):
    server = request.getfixturevalue(name)
    content = [request.getfixturevalue("image")] * (name == "seeing_server") + [text("Rome")]
    fields = {"tools": [{"name": "look", "input_schema": _CITY, "strict": True}]}
    reply = ask(server, user(content), stream, tool_choice={"type": "tool", "name": "look"}, **fields)
    assert said(reply) in ([("look", {"city": "Paris"})], [("look", {"city": "Rome"})])
    assert reply.stop_reason == "tool_use"
    last = ask(server, answered(user(content), reply, content), stream, max_tokens=2, **fields)
    assert last.usage.output_tokens > 0
    assert last.usage.cache_read_input_tokens > max(prompt_tokens(reply) - 129, 0)


def test_images_give_the_reply_of_a_chat(seeing_server, fixtures, image):
    question = text(json.loads((fixtures / "qwen3_5" / "image.json").read_text())["question"])
    url = f"data:image/png;base64,{image['source']['data']}"
    part = {"type": "image_url", "image_url": {"url": url}}
    chat = seeing_server.chat(user([part, question]), temperature=0, max_tokens=8, enable_thinking=False).json
    for given in (image, {"type": "image", "source": {"type": "url", "url": url}}):
        reply = ask(seeing_server, user([given, question]), max_tokens=8)
        assert said(reply) == [("text", chat["choices"][0]["message"]["content"])]
    image_tokens = prompt_tokens(reply) - count(seeing_server, user([question]))
    assert count(seeing_server, result([image])) >= count(seeing_server, result("")) + image_tokens
