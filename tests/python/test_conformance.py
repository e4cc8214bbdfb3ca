"""Real EXL3 checkpoints, and a real chat model, against transformers."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import tiny
import trelliq
from support import assert_close, assert_same_greedy, log_softmax, user


@pytest.mark.parametrize("kernels", ["auto", "portable"])
@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "qwen3_5", "qwen3_5_moe"])
def test_fixture_conforms(fixtures, device, name, kernels):
    reference = load_file(fixtures / name / "reference.safetensors")
    with trelliq.load(fixtures / name, device, context=512, kernels=kernels) as llm:
        logits = llm.logits(reference["input_ids"])
        reply = llm.generate(reference["prompt_ids"], max_tokens=32, temperature=0, ignore_eos=True)
    assert logits.dtype == np.float32
    assert logits.shape == (320, llm.info.vocab_size)
    ours = logits[reference["positions"], : reference["logits"].shape[1]]
    assert_close(reference["logits"], ours, flipped_routes=6 if name.endswith("moe") else 0)
    assert_same_greedy(reference["greedy_ids"], reference["greedy_margins"], reply.token_ids)


def test_fixture_is_described(fixtures, device):
    with trelliq.load(fixtures / "qwen3", device, context=512) as llm:
        info = llm.info
    assert (info.architecture, info.layers, info.hidden_size, info.max_context) == ("Qwen3ForCausalLM", 3, 256, 4096)
    assert [(group.format, group.matrices) for group in info.layer_formats] == [("3-bit mcg", 21)]
    assert info.bits_per_weight == 3
    assert info.eos_tokens == (2,)
    assert info.cache_bytes_per_token == 3 * 2 * 2 * 128 * 2


def test_hub_model_matches_transformers(hub_folder, device):
    messages = user("What is the capital of France? Then name two rivers in it.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub_folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(hub_folder, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    with trelliq.load(hub_folder, device, context=512) as llm:
        assert llm.tokenizer.encode_chat(messages) == prompt
        reply = llm.chat(messages, max_tokens=24, temperature=0, logprobs=True)
        logits = llm.logits(prompt + reply.token_ids)

    assert_close(tiny.logits(model, prompt + reply.token_ids), logits)
    rows = tiny.continuation(model, prompt, len(reply.token_ids))
    decided = assert_same_greedy(rows.argmax(axis=-1), tiny.margins(rows), reply.token_ids)
    np.testing.assert_allclose(reply.logprobs[:decided], log_softmax(rows).max(axis=-1)[:decided], atol=0.02)
    assert reply.text == tokenizer.decode(reply.token_ids, skip_special_tokens=True)
    assert "Paris" in reply.text
