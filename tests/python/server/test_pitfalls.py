"""Faults that other servers have had, one test for each."""

import base64
import io
import json
import random
from pathlib import Path

import jsonschema
import pytest
from PIL import Image

import scripted
import trelliq
from serving import CHAT, COMPLETE, Server, eventually, read
from support import user

_GREEDY = {"temperature": 0, "ignore_eos": True}


def ids(count, seed):
    return random.Random(seed).choices(range(10, 250), k=count)


def message(answer):
    assert answer.status == 200, answer.text
    return answer.json["choices"][0]["message"]


def streamed(answer, key):
    return [text for event in answer.events for choice in event["choices"] if (text := choice["delta"].get(key))]


def cached(answer):
    return answer.json["usage"]["prompt_tokens_details"]["cached_tokens"]


def picture(colour):
    Image.new("RGB", (320, 320), colour).save(data := io.BytesIO(), "PNG")
    return {"type": "image_url", "image_url": f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"}


@pytest.fixture(scope="module")
def hybrid(fixtures, device):
    """Text, vision and draft parts together."""
    options = ["--context", 8192, "--chunk-tokens", 64, "--vision", "on", "--draft", "mtp", "--deterministic"]
    with Server(fixtures / "qwen3_5", "--device", device, *options) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt_tokens", [4, 8000], ids=["decoding", "prefill"])
def test_work_stops_when_a_client_leaves(hybrid, prompt_tokens, stream):
    steps = hybrid.metric("steps_total")
    body = {"prompt": ids(prompt_tokens, steps), "n": 4, "stream": stream, **_GREEDY}
    connection = hybrid.open("POST", COMPLETE, body)
    eventually(lambda: hybrid.metric("steps_total") > steps)
    connection.close()
    hybrid.wait_until_idle()
    whole = 8000 // 64 if prompt_tokens == 8000 else 8000 // 4
    assert hybrid.metric("steps_total") - steps < whole
    assert hybrid.complete("Jane", max_tokens=2, **_GREEDY).json["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_longer_than_the_context(austen_server, stream):
    austen_server.wait_until_idle()
    steps = austen_server.metric("steps_total")
    error = austen_server.complete(ids(1500, 0), stream=stream).refuses(400, "1500", "1024")
    assert error["code"] == "context_length_exceeded"
    austen_server.wait_until_idle()
    assert austen_server.metric("steps_total") == steps

    def sleeps():
        threads = Path(f"/proc/{austen_server.process.pid}/task").glob("*/stat")
        return all(path.read_text().rpartition(")")[2].split()[0] == "S" for path in threads)

    eventually(sleeps)


@pytest.mark.parametrize("max_tokens", [None, 5000])
def test_a_prompt_that_nearly_fills_the_cache(hybrid, max_tokens):
    reply = hybrid.complete(ids(8180, 1), max_tokens=max_tokens, **_GREEDY).json
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", 8192)


def test_long_replies_and_growing_prompts_keep_to_the_planned_pages(austen_server):
    """benchmarks/soak.py watches the bytes."""
    pages = austen_server.metric("pages")
    for length in (1, 300, 600, 1000):
        assert austen_server.complete(ids(length, length), **_GREEDY).json["usage"]["total_tokens"] == 1024
        austen_server.wait_until_idle()
        assert austen_server.metric("pages") == pages


def test_mixed_cache_widths_at_a_long_context(fixtures, device, austen_server):
    def score(server):
        prompt = "It is a truth universally acknowledged, that a single man must be in want of a wife. " * 25
        [choice] = server.complete(prompt, max_tokens=0, echo=True, logprobs=0).json["choices"]
        scores = choice["logprobs"]["token_logprobs"][1:]
        return sum(scores) / len(scores)

    with Server(fixtures / "llama", "--device", device, "--cache", "k8v5", "--context", 4096) as server:
        assert score(server) == pytest.approx(score(austen_server), abs=0.02)
        assert server.complete(ids(4090, 2), **_GREEDY).json["usage"]["total_tokens"] == 4096


def test_a_failure_in_the_engine_ends_only_its_request(server):
    other = server.open("POST", CHAT, {"messages": user("#endless"), "max_tokens": 1000})
    # No token is left to draw, which shows only in a step.
    failing = {"regex_pattern": "ab", "banned_strings": ["b"]}
    server.complete("Hello", **failing).refuses(400)
    answer = server.complete("Hello", **failing, stream=True)
    assert "error" in answer.events[-1]
    assert answer.text.endswith("data: [DONE]\n\n")
    assert message(read(other))["content"] == "tick tock " * 500
    assert server.get("/health").json["status"] == "healthy"


def test_health_follows_a_failing_device(scripted_folder, tmp_path):
    broken = tmp_path / "broken"
    prelude = f"""
import os, trelliq
from trelliq._reply import Running
def read(self, next_event, original=Running._read):
    if os.path.exists({str(broken)!r}):
        raise trelliq.DeviceError("The device has failed.")
    return original(self, next_event)
Running._read = read
"""
    with Server(scripted_folder, prelude=prelude) as server:
        broken.touch()
        server.chat("Hello").refuses(500, "The device has failed.")
        health = server.get("/health")
        assert (health.status, health.json["status"]) == (503, "unhealthy")
        assert health.json["issues"][0]["description"] == "The device has failed."
        broken.unlink()
        assert server.get("/health").json == {"status": "healthy", "issues": [], "model": "loaded"}


def test_text_vision_and_draft_parts_work_together(hybrid):
    """The C++ test PartsThatAreLoadedAreNotCountedAgain has the other half."""
    expected = {"max_seq_len": 8192, "use_vision": True, "draft_mode": "mtp"}
    assert expected.items() <= hybrid.get("/v1/model").json["parameters"].items()
    assert hybrid.chat(user([picture("white")]), max_tokens=16, **_GREEDY).json["usage"]["completion_tokens"] == 16


def test_the_same_prompt_again_is_cached(hybrid, vision_model, device):
    with Server(vision_model("gemma3")[0], "--device", device, "--context", 1024) as sliding:
        for server in (hybrid, sliding):
            first, second = (server.complete(ids(700, 3), max_tokens=4, **_GREEDY) for _ in range(2))
            assert cached(first) == 0
            assert cached(second) > 700 - 64
            assert first.json["choices"] == second.json["choices"]


def test_nothing_leaks_into_another_conversation(hybrid, fixtures, device):
    conversations = [user([picture(colour), {"type": "text", "text": "Who is this?"}]) for colour in ("red", "blue")]
    conversations += [user("Who is this?")]
    replies = [hybrid.chat(messages, max_tokens=6, logprobs=True, **_GREEDY).json for messages in conversations]
    for messages, reply in zip(conversations, replies, strict=True):
        with trelliq.load(fixtures / "qwen3_5", device, context=1024, deterministic=True) as fresh:
            expected = fresh.chat(messages, max_tokens=6, logprobs=True, **_GREEDY).logprobs
        assert [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]] == expected


def test_the_same_image_in_the_next_turn_is_reused(hybrid):
    messages = user([picture("green"), {"type": "text", "text": "Who is this?"}])
    first = hybrid.chat(messages, max_tokens=4, **_GREEDY)
    runs = hybrid.metric("encoded_pictures_total")
    second = hybrid.chat([*messages, message(first), *user("And why?")], max_tokens=1)
    assert hybrid.metric("encoded_pictures_total") == runs
    assert cached(second) > first.json["usage"]["prompt_tokens"] - 64 > 0


def test_drafts_change_no_greedy_reply(fixtures, device):
    library = ["--models-dir", fixtures, "--admin-key", "boss", "--device", device, "--context", 512]
    with Server(*library, key="boss") as server:
        texts = set()
        for draft in [
            {"draft_mode": "disabled"},
            *({"draft_mode": "mtp", "draft_num_tokens": n} for n in (1, 2, 3, 7)),
        ]:
            loading = server.post(
                "/v1/model/load", {"model_name": "qwen3_5", "draft": draft | {"dynamic_draft": False}}
            )
            assert loading.events[-1]["status"] == "finished"
            texts.add(server.complete("Elizabeth", max_tokens=48, **_GREEDY).json["choices"][0]["text"])
            assert (server.metric("steps_total") < 48) == (draft["draft_mode"] == "mtp")
        assert len(texts) == 1


def test_text_that_begins_like_a_stop_string_is_sent_once(server):
    whole = message(server.chat("#stop", stop="END"))["content"]
    assert whole == "".join(streamed(server.chat("#stop", stop="END", stream=True), "content")) == "An ENTRY, the "


def test_a_split_character_is_held_until_whole(server):
    assert "".join(streamed(server.chat("#split", stream=True), "content")) == scripted.SPLIT


@pytest.mark.parametrize(("script", "text"), [("#stop", "An ENTRY, the END and"), ("#split", scripted.SPLIT)])
def test_each_token_has_a_log_probability_while_text_is_held(server, script, text):
    events = server.chat(script, stop="END", logprobs=True, stream=True, stream_options={"include_usage": True}).events
    scores = [event["choices"][0]["logprobs"] for event in events[:-1]]
    entries = [entry for score in scores if score for entry in score["content"]]
    assert len(entries) == events[-1]["usage"]["completion_tokens"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode().removesuffix("<|im_end|>") == text


def test_tools_need_no_configuration(server):
    [choice] = server.chat("#call", tools=scripted.TOOLS).json["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("get_weather", {"city": "Paris"})


@pytest.mark.parametrize("arguments", ['{"city": "Paris"}', {"city": "Paris"}, "", "not JSON"])
def test_a_history_with_calls_renders_and_answers(server, austen_server, arguments):
    call = {"id": "a", "type": "function", "function": {"name": "get_weather", "arguments": arguments}}
    history = [
        *user("Weather?"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "Sunny."}]},
    ]
    assert message(server.chat(history, tools=scripted.TOOLS))["content"] == scripted.AFTER_RESULT
    assert message(austen_server.chat(history, tools=scripted.TOOLS, max_tokens=4, temperature=0))["content"]


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "get_time"}}])
def test_a_call_that_is_asked_for_is_made(server, choice, thinking):
    reply = message(server.chat("Hello", tools=scripted.TOOLS, tool_choice=choice, enable_thinking=thinking))
    [call] = reply["tool_calls"]
    assert reply.get("reasoning_content", "").strip() == (scripted.THOUGHT if thinking else "")
    assert call["function"]["name"] in (("get_time", "get_weather") if choice == "required" else ("get_time",))
    assert isinstance(json.loads(call["function"]["arguments"]), dict)


def test_quoted_json_with_a_name_stays_content(server):
    reply = message(server.chat("#quote", tools=scripted.TOOLS))
    assert reply["content"] == scripted.QUOTE
    assert "tool_calls" not in reply


def test_reasoning_that_the_template_opens_is_kept_apart(server):
    whole, answer = message(server.chat("#think")), server.chat("#think", stream=True)
    assert (whole["reasoning_content"].strip(), whole["content"]) == (scripted.THOUGHT, scripted.ANSWER)
    for key in ("reasoning_content", "content"):
        assert "".join(streamed(answer, key)) == whole[key]


def test_a_schema_holds_over_many_samples(austen_server):
    properties = {"name": {"type": "string", "maxLength": 8}, "age": {"type": "integer"}, "wed": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    wanted = {"type": "json_schema", "json_schema": {"name": "person", "schema": schema}}
    choices = austen_server.chat("Who?", response_format=wanted, n=48, temperature=1.5, seed=0, max_tokens=60).json[
        "choices"
    ]
    finished = [choice for choice in choices if choice["finish_reason"] != "length"]
    assert len(finished) > 24
    for choice in finished:
        jsonschema.validate(json.loads(choice["message"]["content"]), schema)
