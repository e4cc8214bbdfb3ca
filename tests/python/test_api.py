"""`load`, `chat`, `generate`, `stream` and `logits`, as a caller sees them."""

import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tiny
import trelliq
from support import edit_json, log_softmax, user

GREEDY = {"temperature": 0, "ignore_eos": True}
PROMPT = "It is a truth"


@pytest.fixture(scope="module")
def llm(plain_model, device):
    with trelliq.load(plain_model, device, context=1024, deterministic=True) as loaded:
        yield loaded


@pytest.mark.parametrize("count", [0, 1, 17])
def test_max_tokens_is_exact(llm, count):
    reply = llm.generate(PROMPT, max_tokens=count, **GREEDY)
    assert len(reply.token_ids) == count
    assert reply.finish_reason == "length"
    assert reply.prompt_tokens == len(llm.tokenizer.encode(PROMPT))
    assert (reply.accepted_drafts, reply.logprobs, reply.top_logprobs, reply.prompt_logprobs) == (0, None, None, None)


def test_reply_runs_to_the_end_of_the_context(llm):
    reply = llm.generate([5] * (llm.context - 6), **GREEDY)
    assert (len(reply.token_ids), reply.finish_reason) == (6, "length")


def test_every_form_of_a_prompt_gives_the_same_reply(llm):
    ids = llm.tokenizer.encode(PROMPT)
    expected = llm.generate(PROMPT, max_tokens=8, **GREEDY).token_ids
    for form in (ids, tuple(ids), np.array(ids), np.array(ids, np.uint16), list(np.array(ids))):
        assert llm.generate(form, max_tokens=np.int64(8), **GREEDY).token_ids == expected


def test_batch_equals_its_prompts_alone(austen):
    prompts = ["Elizabeth", austen.tokenizer.encode("It is a truth universally"), np.array([400, 401, 402])]
    alone = [austen.generate(prompt, max_tokens=8, **GREEDY).text for prompt in prompts]
    assert [reply.text for reply in austen.generate(prompts, max_tokens=8, **GREEDY)] == alone
    assert [reply.prompt_tokens for reply in austen.generate(np.full((2, 3), 9), max_tokens=1)] == [3, 3]
    assert [reply.text for reply in austen.generate(prompts[:1], max_tokens=8, **GREEDY)] == alone[:1]


def test_threads_share_a_model(austen):
    def ask(prompt):
        return austen.generate(prompt, max_tokens=8, **GREEDY).text

    prompts = ["Elizabeth", "Mr. Darcy", "It is", "Jane was"] * 2
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, prompts)) == [ask(prompt) for prompt in prompts]


@pytest.mark.parametrize("prompt", [PROMPT, [0, 5, 6], user(PROMPT)], ids=["text", "ids", "messages"])
def test_stream_adds_up_to_the_reply(llm, prompt):
    options = {"max_tokens": 40, "temperature": 1, "seed": 3, "ignore_eos": True, "logprobs": True}
    whole = (llm.chat if prompt == user(PROMPT) else llm.generate)(prompt, **options)
    pieces = list(llm.stream(prompt, **options))
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
    assert [value for piece in pieces for value in piece.logprobs] == whole.logprobs
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    assert whole.text == llm.tokenizer.decode(whole.token_ids, skip_special_tokens=True)


def test_logprobs_are_the_models_own(llm):
    ids = llm.tokenizer.encode(PROMPT)
    reply = llm.generate(ids, max_tokens=8, temperature=0.5, top_k=5, seed=1, ignore_eos=True, logprobs=True)
    rows = log_softmax(llm.logits(ids + reply.token_ids[:-1]))[len(ids) - 1 :]
    np.testing.assert_allclose(reply.logprobs, rows[np.arange(8), reply.token_ids], atol=0.02)


def test_seed_repeats_the_draws(llm):
    def draw(seed):
        return llm.generate(PROMPT, max_tokens=24, temperature=1.5, seed=seed, ignore_eos=True).token_ids

    assert draw(2**64 - 1) == draw(2**64 - 1)
    assert draw(0) != draw(1)
    assert draw(None) != draw(None)


@pytest.mark.parametrize("option", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}], ids=str)
def test_each_truncation_reaches_the_sampler(llm, option):
    greedy = llm.generate(PROMPT, max_tokens=12, **GREEDY).token_ids
    assert llm.generate(PROMPT, max_tokens=12, temperature=2, seed=0, ignore_eos=True, **option).token_ids == greedy


def test_unset_options_come_from_the_model(folder, device):
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.6, top_k=1)
    with trelliq.load(folder, device, context=256) as llm:
        assert (llm.info.sampling.temperature, llm.info.sampling.top_k) == (0.6, 1)
        greedy = llm.generate(PROMPT, max_tokens=12, **GREEDY).token_ids
        hot = {"max_tokens": 12, "temperature": 5, "seed": 0, "ignore_eos": True}
        assert llm.generate(PROMPT, top_k=None, **hot).token_ids == greedy
        assert llm.generate(PROMPT, top_k=0, **hot).token_ids != greedy


def test_stop_strings_and_tokens(austen):
    whole = austen.generate(PROMPT, max_tokens=24, **GREEDY)
    stop = whole.text[20:25]
    for form in (stop, [stop], ("never said", stop)):
        reply = austen.generate(PROMPT, max_tokens=24, stop=form, **GREEDY)
        assert (reply.text, reply.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
    token = whole.token_ids[5]
    reply = austen.generate(PROMPT, max_tokens=24, stop=["never said", token], **GREEDY)
    assert (reply.token_ids, reply.finish_reason) == (whole.token_ids[: whole.token_ids.index(token) + 1], "stop")


def test_end_token_stops_unless_ignored(llm, folder, device):
    tokens = llm.generate(PROMPT, max_tokens=6, **GREEDY).token_ids
    edit_json(folder / "generation_config.json", eos_token_id=[2, tokens[0]])
    with trelliq.load(folder, device, context=256) as eager:
        reply = eager.generate(PROMPT, max_tokens=6, temperature=0)
        assert (reply.token_ids, reply.text, reply.finish_reason) == (tokens[:1], "", "stop")
        assert eager.generate(PROMPT, max_tokens=6, **GREEDY).token_ids == tokens


def test_only_chat_drops_a_sentencepiece_space(folder, device):
    tiny.save_sentencepiece_tokenizer(folder, "first")
    with trelliq.load(folder, device, context=256) as llm:
        ids = llm.tokenizer.encode_chat(user("hello"))
        draws = ({"max_tokens": 6, "temperature": 5, "seed": seed, "ignore_eos": True} for seed in range(2000))
        options = next(draw for draw in draws if llm.generate(ids, **draw | {"max_tokens": 1}).text[:1] == " ")
        expected = llm.generate(ids, **options).text[1:]
        assert llm.chat(user("hello"), **options).text == expected
        assert "".join(piece.text for piece in llm.stream(user("hello"), **options)) == expected


def test_folder_without_a_tokenizer_takes_ids(llm, folder, device):
    (folder / "tokenizer.json").unlink()
    with trelliq.load(folder, device, context=256) as bare:
        reply = bare.generate([0, 5, 6], max_tokens=4, **GREEDY)
        assert (reply.token_ids, reply.text) == (llm.generate([0, 5, 6], max_tokens=4, **GREEDY).token_ids, "")
        with pytest.raises(trelliq.CheckpointError, match=r"no tokenizer\.json"):
            bare.generate("text")


BAD_OPTIONS = {
    "max_tokens": [-1, 2**31, 1.5, "3", True, 10**5000],
    "temperature": [-0.1, math.nan, math.inf, 1e300, "hot", 10**400],
    "top_k": [-1, 2**40, 0.5],
    "top_p": [-1, 1.5, math.nan],
    "min_p": [2, [0.1]],
    "seed": [-1, 2**64, 1.0],
    "stop": [5, b"x", [None], [-1], [tiny.VOCABULARY], ["\ud800"], [""], {"a": 1}],
    "ignore_eos": ["yes", 2],
    "logprobs": [5],
    "top_logprobs": [-1, 101, True],
    "prompt_logprobs": [1],
    "min_tokens": [-1, "2"],
    "token_healing": [1],
    "banned_strings": [5, [""], [7], ["x" * 2000]],
    "banned_tokens": [5, [-1], [tiny.VOCABULARY], ["a"]],
    "logit_bias": [[5], {-1: 1}, {"a": 1}, {5: math.nan}, {5: math.inf}, {5: "up"}],
    "repetition_penalty": [0, -1, math.nan],
    "presence_penalty": [1e9],
    "frequency_penalty": [-1e9],
    "penalty_range": [-1],
    "penalty_decay": [-1],
    "typical_p": [1.5],
    "dry_multiplier": [-1],
    "dry_base": [0.5],
    "dry_allowed_length": [0, 1000],
    "dry_range": [-1],
    "dry_breakers": [[""], [1]],
    "xtc_probability": [2],
    "xtc_threshold": [-1],
    "adaptive_target": [2],
    "adaptive_decay": [1.5],
    "sampler_order": [["top_a"], ["top_k", "top_k"], 5],
    "json_schema": [5, "{", {"type": "text"}, {"$ref": "#/nowhere"}, {"type": "integer", "minimum": 2, "maximum": 1}],
    "regex": [5, "(", r"(a)\1", "a" * 2**21],
    "grammar": [5, "", "start: missing", 'root ::= "a', "root ::= missing"],
    "constraint": [[1, 2]],
    "temprature": [1],
    "enable_thinking": [False],
}


@pytest.mark.parametrize("name", BAD_OPTIONS)
def test_bad_option_is_refused_by_name(llm, name):
    steps = llm.stats().steps
    for value in BAD_OPTIONS[name]:
        for call, prompt in ((llm.generate, PROMPT), (llm.stream, PROMPT), (llm.chat, user(PROMPT))):
            with pytest.raises(trelliq.ArgumentError, match=name):
                call(prompt, **{name: value})
    assert llm.stats().steps == steps


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ([], "empty"),
        (None, "string or a list"),
        (7, "string or a list"),
        (b"bytes", "string or a list"),
        ("a\udc80", "surrogate"),
        ([1, tiny.VOCABULARY], r"prompt\[1\].*0 to 330, not 331"),
        ([-1], "not -1"),
        ([2**70], "token id"),
        ([1.0], "token id"),
        ([True], "token id"),
        (np.array([0.5]), "token id"),
        ([1, "a"], "token id"),
        (["a", 1], r"prompt\[1\]"),
        (np.zeros((1, 1, 1), int), "token id"),
        (user("a"), "chat"),
    ],
    ids=repr,
)
def test_bad_prompt_is_refused(llm, prompt, words):
    with pytest.raises(trelliq.ArgumentError, match=words):
        llm.generate(prompt, max_tokens=1)


@pytest.mark.parametrize("ids", ["text", [], [tiny.VOCABULARY], [[1]], None], ids=repr)
def test_logits_refuses_bad_ids(llm, ids):
    with pytest.raises(trelliq.ArgumentError):
        llm.logits(ids)


def test_template_arguments_need_messages(llm):
    with pytest.raises(trelliq.ArgumentError, match="must be messages"):
        llm.stream(PROMPT, tools=[])


def test_prompt_longer_than_the_context_gives_both_lengths(llm):
    for call in (llm.generate, llm.stream, llm.logits):
        with pytest.raises(trelliq.ContextError, match=r"1500.*1024"):
            call([5] * 1500)
    assert len(llm.generate([5], max_tokens=2, **GREEDY).token_ids) == 2


@pytest.mark.parametrize(
    "option",
    [
        {"cache": "q9"},
        {"cache": None},
        {"draft": "n-gram"},
        {"draft": 3},
        {"max_drafts": 0},
        {"max_drafts": 8},
        {"max_sequences": 129},
        {"deterministic": 1},
        {"host_cache_bytes": -1},
        {"context": 0},
        {"context": 2**31},
        {"threads": -1},
        {"kernels": "quantum"},
        {"device": "tpu"},
        {"device": 0},
        {"revision": "main"},
        {"progress": "loud"},
    ],
    ids=str,
)
def test_bad_load_option_is_refused_by_name(plain_model, option):
    with pytest.raises(trelliq.Error, match=next(iter(option))):
        trelliq.load(plain_model, **option)


def test_errors_are_ordinary_exceptions(tmp_path):
    assert issubclass(trelliq.ContextError, ValueError)
    undecodable = tmp_path / "caf\udce9"
    undecodable.mkdir()
    with pytest.raises(trelliq.CheckpointError, match=r"caf\\xe9.*config\.json") as caught:
        trelliq.load(undecodable)
    assert type(pickle.loads(pickle.dumps(caught.value))) is trelliq.CheckpointError
