"""OpenAI's own client, against real servers."""

import base64
import json
import math

import jsonschema
import openai
import pydantic
import pytest

import scripted
import trelliq
from serving import CHAT
from support import user

_SEVEN = {"const": 7}
_FORECAST = {
    "type": "function",
    "function": {
        "name": "forecast",
        "strict": True,
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"enum": ["Paris", "Rome"]},
                "days": {"type": "integer", "minimum": 1, "maximum": 9},
            },
            "required": ["city", "days"],
            "additionalProperties": False,
        },
    },
}


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, _strict_response_validation=True)


def chat(server, messages, stream, **fields):
    """The whole completion, which for a stream the client's own helper puts together."""
    messages = user(messages) if isinstance(messages, str) else messages
    with client_of(server) as client:
        if not stream:
            return client.chat.completions.create(model="any", messages=messages, **fields)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(
            model="any", messages=messages, stream=True, stream_options={"include_usage": True}, **fields
        ):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot


@pytest.fixture(scope="module")
def engine(fixtures):
    with trelliq.load(fixtures / "llama", "cpu", context=1024, threads=1) as llm:
        yield llm


def test_a_reply_is_the_engines(austen_server, engine, stream):
    messages = user("Who is Mr. Darcy? " * 20)
    expected = engine.chat(messages, max_tokens=24, temperature=0.9, seed=3, top_logprobs=2)
    for _ in range(2):
        reply = chat(
            austen_server, messages, stream, max_tokens=24, temperature=0.9, seed=3, logprobs=True, top_logprobs=2
        )
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert choice.finish_reason == expected.finish_reason
    assert [entry.logprob for entry in choice.logprobs.content] == pytest.approx(expected.logprobs)
    assert [[top.logprob for top in entry.top_logprobs] for entry in choice.logprobs.content] == [
        pytest.approx(list(top.values())) for top in expected.top_logprobs
    ]
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (expected.prompt_tokens, len(expected.token_ids))
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    assert usage.prompt_tokens_details.cached_tokens > usage.prompt_tokens - 64
    assert reply.model == "llama"


def test_choices_differ_and_a_seed_repeats_them(austen_server, stream):
    first, second = (
        chat(austen_server, "Speak.", stream, n=3, max_tokens=8, temperature=1.5, seed=7) for _ in range(2)
    )
    texts = [choice.message.content for choice in first.choices]
    assert [choice.index for choice in first.choices] == [0, 1, 2]
    assert len(set(texts)) == 3
    assert texts == [choice.message.content for choice in second.choices]
    assert first.usage.prompt_tokens == chat(austen_server, "Speak.", False, max_tokens=1).usage.prompt_tokens


def test_parallel_calls_make_a_round_trip(server, stream):
    messages = user("#parallel")
    [choice] = chat(server, messages, stream, tools=scripted.TOOLS).choices
    calls = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert not choice.message.content
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == [
        ("get_weather", {"city": "Paris"}),
        ("get_time", {"zone": "CET"}),
    ]
    assert len({call.id for call in calls}) == 2
    messages += [choice.message, *({"role": "tool", "tool_call_id": call.id, "content": "Fine."} for call in calls)]
    [choice] = chat(server, messages, stream, tools=scripted.TOOLS).choices
    assert (choice.message.content, choice.finish_reason) == (scripted.AFTER_RESULT, "stop")


@pytest.mark.parametrize("which", ["austen_server", "seeing_server", "hub_server"])
def test_real_models_make_a_round_trip(request, which, stream):
    server = request.getfixturevalue(which)
    messages = user("Weather in Rome?")
    named = {"type": "function", "function": {"name": "forecast"}}
    [choice] = chat(server, messages, stream, tools=[_FORECAST], tool_choice=named, temperature=0).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "forecast")
    jsonschema.validate(json.loads(call.function.arguments), _FORECAST["function"]["parameters"])
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny."}]
    reply = chat(server, messages, stream, tools=[_FORECAST], tool_choice="none", temperature=0, max_tokens=4)
    assert reply.choices[0].message.content


def test_the_hub_model_answers(hub_server, stream):
    reply = chat(hub_server, "What is the capital of France?", stream, temperature=0, max_tokens=12)
    assert "Paris" in reply.choices[0].message.content


def test_arguments_are_streamed_as_they_come(server):
    events = server.chat("#preamble", tools=scripted.TOOLS, stream=True).events
    deltas = [event["choices"][0]["delta"] for event in events]
    calls = [delta["tool_calls"][0] for delta in deltas if "tool_calls" in delta]
    assert deltas[0]["role"] == "assistant"
    assert "".join(delta.get("content", "") for delta in deltas).strip() == scripted.PREAMBLE
    assert calls[0]["function"] == {"name": "get_weather", "arguments": ""}
    assert all("id" not in call and call["index"] == 0 for call in calls[1:])
    assert [event["choices"][0]["finish_reason"] for event in events] == [None] * (len(events) - 1) + ["tool_calls"]


def test_one_call_at_most_if_asked(server):
    reply = chat(server, "#parallel", False, tools=scripted.TOOLS, parallel_tool_calls=False)
    assert [call.function.name for call in reply.choices[0].message.tool_calls] == ["get_weather"]


def test_response_formats(server, austen_server):
    class Verdict(pydantic.BaseModel):
        amiable: bool
        rank: int = pydantic.Field(ge=0, le=5)

    with client_of(austen_server) as client:
        reply = client.chat.completions.parse(model="any", messages=user("Judge him."), response_format=Verdict)
    assert isinstance(reply.choices[0].message.parsed, Verdict)
    reply = chat(server, "Hello", False, response_format={"type": "json_object"})
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object", "schema": _SEVEN}},
        {"response_format": {"type": "json_schema", "schema": _SEVEN}},
        {"response_format": {"type": "json", "json_schema": _SEVEN}},
        {"response_format": {"type": "json_schema", "json_schema": _SEVEN}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": _SEVEN}}, "json_schema": _SEVEN},
    ],
)
def test_a_schema_counts_wherever_a_client_puts_it(server, fields):
    assert server.chat("Hello", **fields).json["choices"][0]["message"]["content"] == "7"


@pytest.mark.parametrize(("stop", "finish"), [("Par", "stop"), ("</tool_call>", "tool_calls")])
def test_only_whole_calls_finish_with_tool_calls(server, stream, stop, finish):
    assert chat(server, "#call", stream, tools=scripted.TOOLS, stop=stop).choices[0].finish_reason == finish


def test_the_largest_integer_is_no_limit(server):
    assert chat(server, "Hello", False, max_tokens=2**63 - 1).choices[0].message.content == scripted.PLAIN


def test_an_image_gives_the_reference_reply(seeing_server, fixtures, stream):
    reference = json.loads((fixtures / "qwen3_5" / "image.json").read_text())
    url = f"data:image/png;base64,{base64.b64encode((fixtures / 'qwen3_5' / 'image.png').read_bytes()).decode()}"
    parts = [
        {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
        {"type": "text", "text": reference["question"]},
    ]
    count = len(reference["logprobs"])
    reply = chat(seeing_server, user(parts), stream, temperature=0, max_tokens=count, logprobs=True)
    logprobs = [entry.logprob for entry in reply.choices[0].logprobs.content]
    assert logprobs == pytest.approx(reference["logprobs"], abs=0.01)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_of_texts_and_ids(austen_server, engine):
    prompts = ["It is a truth", "Elizabeth"]
    expected = [reply.text for reply in engine.generate(prompts, max_tokens=6, temperature=0)]
    with client_of(austen_server) as client:
        for given in (prompts, [engine.tokenizer.encode(prompt) for prompt in prompts]):
            reply = client.completions.create(model="any", prompt=given, max_tokens=6, temperature=0, n=2)
            assert [choice.text for choice in reply.choices] == [text for text in expected for _ in range(2)]
    texts = ["", ""]
    for event in austen_server.complete(prompts, max_tokens=6, temperature=0, stream=True).events:
        texts[event["choices"][0]["index"]] += event["choices"][0]["text"]
    assert texts == expected


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt(austen_server, engine, max_tokens):
    prompt = "Mr. Bennet replied — that he had not."
    expected = engine.generate(prompt, max_tokens=max_tokens, temperature=0, prompt_logprobs=True, logprobs=True)
    [choice] = austen_server.complete(prompt, max_tokens=max_tokens, temperature=0, echo=True, logprobs=1).json[
        "choices"
    ]
    scores = choice["logprobs"]
    assert choice["text"] == prompt + expected.text
    assert scores["token_logprobs"] == pytest.approx(expected.prompt_logprobs + expected.logprobs)
    assert scores["top_logprobs"][0] is None
    for token, offset in zip(scores["tokens"], scores["text_offset"], strict=True):
        assert token.startswith(("bytes:", "<|")) or choice["text"].startswith(token, offset)


def test_models_and_errors(server):
    with client_of(server) as client:
        assert [model.id for model in client.models.list()] == ["scripted"]
        assert client.models.retrieve("scripted").id == "scripted"
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve("other")
        with pytest.raises(openai.BadRequestError, match="temperature"):
            client.chat.completions.create(model="any", messages=user("Hello"), temperature=-1)


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"content": "Hello"}]}, "messages[0].role", "required"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content", "string, or a valid list"),
        ({"messages": ["Hello"]}, "messages[0]", "should be an object."),
        ({"max_tokens": -2}, "max_tokens", "-1"),
        ({"top_p": "high"}, "top_p", "number"),
        ({"tool_choice": {"type": "function", "function": {}}}, "tool_choice.function.name", "required"),
        ({"functions": [{"name": "f"}]}, "functions", "Use tools"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "schema"),
    ],
)
def test_a_mistake_is_named(server, fields, param, words):
    assert server.post(CHAT, {"messages": user("Hello"), **fields}).refuses(400, words)["param"] == param


def test_null_is_the_same_as_nothing(server):
    nulls = dict.fromkeys(["tools", "tool_choice", "stop", "n", "stream", "stream_options", "logprobs", "seed"])
    assert server.chat("Hello", **nulls).json["choices"][0]["message"]["content"] == scripted.PLAIN


def test_an_infinite_bias_bans(server):
    [token] = server.post("/v1/token/encode", {"text": "<|im_end|>"}).json["tokens"]
    assert server.chat("Hello", logit_bias={token: -math.inf}, max_tokens=9).json["usage"]["completion_tokens"] == 9
