"""The sampling options, as a caller sees them. tests/cpp/sampling_test.cpp checks their arithmetic."""

import math

import numpy as np
import pytest

import trelliq
from support import copy_model, edit_json, log_softmax

PROMPT = "It is a truth"
HOT = {"max_tokens": 60, "temperature": 1, "seed": 5, "ignore_eos": True}
GREEDY = {"max_tokens": 40, "temperature": 0, "ignore_eos": True}


@pytest.mark.parametrize(
    ("before", "option"),
    [
        ({}, {"typical_p": 0.3}),
        ({}, {"repetition_penalty": 3}),
        ({}, {"presence_penalty": 3}),
        ({}, {"frequency_penalty": -1}),
        ({"frequency_penalty": -1}, {"penalty_range": 1}),
        ({"frequency_penalty": -1, "penalty_range": 1}, {"penalty_decay": 50}),
        ({"temperature": 0}, {"dry_multiplier": 5}),
        ({"temperature": 0, "dry_multiplier": 0.01}, {"dry_base": 1000}),
        ({"temperature": 0, "dry_multiplier": 5}, {"dry_allowed_length": 100}),
        ({"temperature": 0, "dry_multiplier": 5}, {"dry_range": 2}),
        ({"temperature": 0, "dry_multiplier": 5}, {"dry_breakers": [" "]}),
        ({}, {"xtc_probability": 1}),
        ({"xtc_probability": 1}, {"xtc_threshold": 0.01}),
        ({"min_p": 0.1}, {"adaptive_target": 0.3}),
        ({"min_p": 0.1, "adaptive_target": 0.3}, {"adaptive_decay": 0}),
        ({"temperature": 5, "min_p": 0.3}, {"sampler_order": ["min_p", "temperature"]}),
    ],
    ids=str,
)
def test_each_option_changes_the_reply(austen, before, option):
    prompt = "I am sure that I am sure that I am sure"
    assert austen.generate(prompt, **HOT | before | option).text != austen.generate(prompt, **HOT | before).text


def test_greedy_with_penalties_is_the_best_penalized_logit(austen):
    ids = austen.tokenizer.encode(PROMPT)
    reply = austen.generate(ids, **GREEDY, repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=0.25)
    for logits, token in zip(austen.logits(ids + reply.token_ids[:-1])[len(ids) - 1 :], reply.token_ids, strict=True):
        counts = np.bincount(ids, minlength=len(logits))
        penalized = np.where(logits > 0, logits / 1.3, logits * 1.3) - 0.5 - 0.25 * counts
        assert token == np.where(counts > 0, penalized, logits).argmax()
        ids.append(token)


def test_biases_and_bans(austen):
    first = austen.generate(PROMPT, **GREEDY).token_ids[0]
    for key in (77, "77", np.int64(77)):
        assert set(austen.generate(PROMPT, **HOT, logit_bias={key: 100}).token_ids) == {77}
    for ban in ({"logit_bias": {first: -math.inf}}, {"banned_tokens": {first}}):
        assert first not in austen.generate(PROMPT, **GREEDY, **ban).token_ids
    with pytest.raises(trelliq.ArgumentError, match="No token is left"):
        austen.generate(PROMPT, banned_tokens=range(austen.info.vocab_size))


def test_penalties_come_from_the_generation_config(austen, fixtures, device, tmp_path):
    folder = copy_model(fixtures / "llama", tmp_path / "model")
    edit_json(folder / "generation_config.json", repetition_penalty=1.8)
    with trelliq.load(folder, device, context=256, deterministic=True) as llm:
        assert llm.info.sampling.repetition_penalty == 1.8
        assert llm.generate(PROMPT, **GREEDY).text == austen.generate(PROMPT, **GREEDY, repetition_penalty=1.8).text
        assert llm.generate(PROMPT, **GREEDY, repetition_penalty=1).text == austen.generate(PROMPT, **GREEDY).text


def test_top_logprobs_of_the_reply_and_the_prompt(austen):
    ids = austen.tokenizer.encode(PROMPT)
    options = HOT | {"max_tokens": 5, "top_logprobs": 3, "prompt_logprobs": True, "banned_tokens": [1]}
    reply = austen.generate(ids, **options)
    rows = log_softmax(austen.logits(ids + reply.token_ids[:-1]))
    assert reply.prompt_logprobs[0] is reply.prompt_top_logprobs[0] is None
    scores = reply.prompt_logprobs[1:] + reply.logprobs
    np.testing.assert_allclose(scores, rows[np.arange(len(rows)), ids[1:] + reply.token_ids], atol=1e-4)
    for row, top in zip(rows, reply.prompt_top_logprobs[1:] + reply.top_logprobs, strict=True):
        assert list(top) == np.argsort(-row)[:3].tolist()
        np.testing.assert_allclose(list(top.values()), row[list(top)], atol=1e-4)
    first, *others = austen.stream(ids, **options)
    assert first.prompt_logprobs == reply.prompt_logprobs
    assert all(piece.prompt_logprobs is None for piece in others)
    assert austen.generate(ids, max_tokens=0, prompt_logprobs=True).prompt_logprobs == reply.prompt_logprobs


def test_min_tokens_holds_off_the_end(austen):
    eager = {"logit_bias": {austen.info.eos_tokens[0]: 100}}
    assert len(austen.generate(PROMPT, **eager).token_ids) == 1
    assert len(austen.generate(PROMPT, min_tokens=9, **eager).token_ids) == 10


def test_banned_strings_never_reach_a_stream(austen):
    banned = ["the", " And ", "e, "]
    assert "the" in austen.generate(PROMPT, **HOT).text
    whole = austen.generate(PROMPT, **HOT, banned_strings=banned, logprobs=True)
    pieces = list(austen.stream(PROMPT, **HOT, banned_strings=banned, logprobs=True))
    assert not any(text.lower() in whole.text.lower() for text in banned)
    assert len(whole.token_ids) == len(whole.logprobs) == 60
    assert "".join(piece.text for piece in pieces) == whole.text == austen.tokenizer.decode(whole.token_ids)
    assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids


def test_token_healing_finishes_the_last_word(austen):
    prompt = "said Mrs. Bennet to "
    ids = austen.tokenizer.encode(prompt)
    reply = austen.generate(prompt, **GREEDY, token_healing=True)
    spaced = [token for token in range(austen.info.vocab_size) if austen.tokenizer.decode([token]).startswith(" ")]
    assert reply.token_ids[0] == max(spaced, key=austen.logits(ids[:-1])[-1].__getitem__)
    assert reply.token_ids[1:] == austen.generate(ids[:-1] + reply.token_ids[:1], **GREEDY).token_ids[:-1]
    assert " " + reply.text == austen.tokenizer.decode(reply.token_ids, skip_special_tokens=True)
    assert reply.prompt_tokens == len(ids)
    for seed in range(20):
        healed = austen.generate("said Mrs. Bennet to h", max_tokens=1, temperature=9, seed=seed, token_healing=True)
        assert austen.tokenizer.decode(healed.token_ids) == " h" + healed.text
