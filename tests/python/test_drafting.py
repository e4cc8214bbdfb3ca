"""Drafting, and models with recurrent state."""

import json

import jsonschema
import pytest

import trelliq
from support import assert_one_error, copy_model, run_cli, user

PROMPT = "It is a truth universally acknowledged, that"
SYSTEM = {"role": "system", "content": "You are a novelist, who writes of the families of a country town."}


@pytest.fixture(scope="module")
def plain(fixtures, device):
    with trelliq.load(fixtures / "qwen3_5", device, context=1024, draft="off", deterministic=True) as llm:
        yield llm


@pytest.fixture(scope="module", params=["mtp", "ngram", "model"])
def drafting(request, fixtures, device):
    draft = fixtures / "llama" if request.param == "model" else request.param
    options = {"context": 1024, "draft": draft, "adaptive_drafts": False, "deterministic": True}
    with trelliq.load(fixtures / "qwen3_5", device, **options) as llm:
        assert llm.draft == request.param
        yield llm


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.5, "seed": 1}])
def test_drafted_equals_plain(plain, drafting, sampling):
    # The penalty makes the text repeat itself, which n-grams need.
    options = {"max_tokens": 80, "logprobs": True, "presence_penalty": -2, **sampling}
    accepted = proposed = 0
    for prompt in (PROMPT, "Mr. Bennet replied that he had not.", "My dear Lizzy, my dear Jane, my dear"):
        expected, reply = (llm.generate(prompt, **options) for llm in (plain, drafting))
        assert (reply.token_ids, reply.logprobs, reply.text) == (expected.token_ids, expected.logprobs, expected.text)
        assert (expected.accepted_drafts, expected.proposed_drafts) == (0, 0)
        accepted += reply.accepted_drafts
        proposed += reply.proposed_drafts
    assert 0 < accepted < proposed


def test_a_schema_holds_with_drafts(plain, drafting):
    name = {"type": "string", "enum": ["Elizabeth Bennet", "Lady Catherine"]}
    schema = {"type": "array", "items": name, "minItems": 4, "maxItems": 4}
    expected, reply = (llm.chat(user("Who?"), json_schema=schema, seed=1, max_tokens=200) for llm in (plain, drafting))
    jsonschema.validate(json.loads(reply.text), schema)
    assert reply.token_ids == expected.token_ids
    assert reply.proposed_drafts > 0


@pytest.mark.parametrize(
    ("model", "options", "chosen"),
    [
        ("qwen3_5", {}, "mtp"),
        ("llama", {}, "off"),
        ("qwen3_5", {"draft": None}, "off"),
        ("qwen3_5", {"draft": False}, "off"),
    ],
)
def test_mtp_is_the_default_where_it_is_stored(fixtures, device, model, options, chosen):
    with trelliq.load(fixtures / model, device, context=64, **options) as llm:
        assert (llm.draft, llm.info.has_mtp) == (chosen, model == "qwen3_5")
        assert (llm.generate(PROMPT, max_tokens=20, ignore_eos=True).proposed_drafts > 0) == (chosen == "mtp")


def test_a_drafter_that_cannot_serve_is_refused_with_the_reason(fixtures, plain_model, tmp_path):
    with pytest.raises(trelliq.CheckpointError, match="no MTP layer"):
        trelliq.load(fixtures / "llama", draft="mtp")
    with pytest.raises(trelliq.ArgumentError, match=r"another vocabulary: it has \d+ tokens, and the model 1000"):
        trelliq.load(fixtures / "llama", draft=plain_model)
    with pytest.raises(trelliq.CheckpointError, match=r"draft model.*doesn't exist"):
        trelliq.load(fixtures / "llama", draft=tmp_path / "absent")
    with pytest.raises(trelliq.CheckpointError, match=r"draft model.*no config.json"):
        trelliq.load(fixtures / "llama", draft=tmp_path)

    swapped = copy_model(fixtures / "qwen3", tmp_path / "swapped")
    tokenizer = json.loads((swapped / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (swapped / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert_one_error(run_cli("chat", fixtures / "llama", "-p", "Hi", "--draft", swapped), "another vocabulary", "'b'")


def test_a_hybrid_that_ends_in_zeros_is_refused(fixtures, tmp_path):
    weights = copy_model(fixtures / "qwen3_5_moe", tmp_path / "model") / "model.safetensors"
    data = weights.read_bytes()
    weights.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    assert_one_error(run_cli("chat", weights.parent, "-p", "Hi"), "model.safetensors", "unfinished download")


def test_each_kind_of_chat_prefix_hits_on_a_hybrid(fixtures, device, plain):
    def length(messages):
        return len(plain.tokenizer.encode_chat(messages, add_generation_prompt=False)) - 1  # To the end token.

    with trelliq.load(fixtures / "qwen3_5", device, context=1024, deterministic=True) as llm:

        def cached(messages):
            reply = llm.chat(messages, max_tokens=12, temperature=0, logprobs=True)
            assert reply.logprobs == plain.chat(messages, max_tokens=12, temperature=0, logprobs=True).logprobs
            return reply.cached_tokens

        opening = [SYSTEM, *user("Who has taken Netherfield Park?")]
        prompt_tokens = len(llm.tokenizer.encode_chat(opening))
        history = [
            *opening,
            {"role": "assistant", "content": "A young man of large fortune, from the north of England."},
        ]
        assert cached(opening) == 0
        assert cached(opening) == prompt_tokens - 1
        assert cached([*history, *user("Is he married or single?")]) == prompt_tokens
        assert cached([*history, *user("What is his name, my dear?")]) == length(history)
        assert cached([SYSTEM, *user("Tell me of the ball at Meryton.")]) == length([SYSTEM])
        assert llm.stats().restored_snapshots == 4


def test_the_commands_report_drafts_and_state(fixtures, device):
    model = fixtures / "qwen3_5"
    chat = ["chat", model, "--device", device, "-p", "Hello", "--temperature", 0, "--max-tokens", 30]
    drafted, undrafted = run_cli(*chat, "--draft", "mtp"), run_cli(*chat, "--draft", "off")
    assert drafted.stdout == undrafted.stdout
    assert "drafts accepted" in drafted.stderr
    assert "draft" not in undrafted.stderr
    assert "for each request" in run_cli("info", model).stdout

    bench = ["bench", model, "--device", device, "--context", 256, "--cases", "decode-1,verify-3", "--json"]
    report = json.loads(run_cli(*bench).stdout)
    assert (report["draft"], report["cases"][1]["drafts"]) == ("off", 3)
    assert report["cases"][1]["plain_steps"] > 0
    assert json.loads(run_cli(*bench, "--draft", "mtp").stdout)["draft"] == "mtp"
