"""Cache types, prefix reuse and the cursor."""

import json

import numpy as np
import pytest

import tiny
import trelliq
from support import assert_close, log_softmax, run_cli, user

IDS = np.random.default_rng(0).integers(3, 300, 200).tolist()


def test_more_bits_bring_the_logits_closer(fixtures, device):
    def logprobs(cache):
        with trelliq.load(fixtures / "llama", device, context=256, cache=cache) as llm:
            return log_softmax(llm.logits(IDS))

    exact = logprobs("f16")
    divergence = {
        cache: (np.exp(exact) * (exact - logprobs(cache))).sum(axis=-1).mean()
        for cache in ("fp8", "k8v4", *(f"q{bits}" for bits in range(2, 9)))
    }
    # A bit more quarters the error's variance.
    assert all(divergence[f"q{bits + 1}"] < divergence[f"q{bits}"] / 2 for bits in range(2, 8))
    assert 0 < divergence["q8"] < divergence["k8v4"] < divergence["q4"]
    assert divergence["fp8"] < divergence["q4"]


def test_info_gives_each_types_memory(fixtures):
    def size(cache):
        return json.loads(run_cli("info", fixtures / "llama", "--json", "--cache", cache).stdout)[
            "cache_bytes_per_token"
        ]

    assert size("fp8") <= 0.52 * size("f16")
    assert size("k8v5") == size("f16") * 7 / 16


def test_a_next_turn_computes_only_what_is_new(plain_model, device):
    with trelliq.load(plain_model, device, context=1024) as llm:
        first = llm.chat(user("Hello there. " * 20), max_tokens=4)
        second = llm.chat(
            [*user("Hello there. " * 20), {"role": "assistant", "content": "Hi"}, *user("And?")], max_tokens=4
        )
        assert first.cached_tokens == 0
        assert first.prompt_tokens <= second.cached_tokens < second.prompt_tokens


def test_a_cache_may_hold_several_contexts(plain_model, device):
    with trelliq.load(plain_model, device, context=64, cache_tokens=256) as llm:
        assert [len(reply.token_ids) for reply in llm.generate([[5], [6], [7], [8]], ignore_eos=True)] == [63] * 4
        assert (llm.context, llm.stats().pages, llm.stats().preemptions) == (64, 4, 0)
    with pytest.raises(trelliq.ArgumentError, match="cache_tokens"):
        trelliq.load(plain_model, device, context=64, cache_tokens=10)


def test_the_host_tier_keeps_what_the_cache_has_no_room_for(plain_model, device):
    with trelliq.load(plain_model, device, context=256, host_cache_bytes=1 << 24) as llm:
        cached = [llm.generate(ids, max_tokens=1).cached_tokens for ids in (IDS, IDS[::-1], IDS)]
        assert cached == [0, 0, len(IDS) - 1]
        assert llm.stats().restored_pages == 4


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [3.0] * 16, "factor": 4.0},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_keys_rotated_for_another_length_are_not_reused(tmp_path, device, rope):
    rope = rope | {"rope_theta": 100.0, "original_max_position_embeddings": 100}
    tiny.save_model(tmp_path, "Llama", head_dim=32, max_position_embeddings=100, rope_parameters=rope)
    with trelliq.load(tmp_path, device, context=2048) as llm:
        cursor = llm.cursor()
        for length in (90, 150, 200, 80):
            assert_close(cursor.logits(IDS[:length])[None], llm.logits(IDS[:length])[-1:])
        assert cursor.cached_tokens == 79


def test_a_cursor_rewinds_and_outlives_nothing(plain_model, device):
    with trelliq.load(plain_model, device, context=1024, deterministic=True) as llm:
        cursor = llm.cursor()
        assert cursor.logits(IDS[:70]).shape == (llm.info.vocab_size,)
        forked = IDS[:50] + IDS[100:110]
        rows = cursor.new_logits(np.array(forked))
        assert cursor.cached_tokens == 50
        np.testing.assert_array_equal(rows, llm.logits(forked)[50:])
        with pytest.raises(trelliq.ArgumentError, match="empty"):
            cursor.logits([])
    with pytest.raises(trelliq.Error, match="closed"):
        cursor.logits(IDS)
