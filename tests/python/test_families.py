"""Each family, shape, file layout and RoPE scaling, on random models, against transformers."""

import copy

import numpy as np
import pytest
import torch
from safetensors import safe_open

import tiny
import trelliq
from support import assert_close, edit_json, log_softmax

IDS = np.random.default_rng(0).integers(tiny.VOCABULARY, size=300).tolist()
STEPS = 24


def assert_matches(folder, device, model, prompt_tokens=52):
    prompt = IDS[:prompt_tokens]
    with trelliq.load(folder, device, context=512) as llm:
        reply = llm.generate(prompt, max_tokens=STEPS, temperature=0, ignore_eos=True, logprobs=True)
        short, long = llm.logits(prompt), llm.logits(IDS)
    # transformers' dynamic table remembers the longest sequence it has seen, so lengths only grow here.
    assert_close(tiny.logits(model, prompt), short)
    rows = log_softmax(tiny.continuation(model, prompt, STEPS, forced=reply.token_ids))
    assert_close(tiny.logits(model, IDS), long)

    # Following our tokens checks every step, even after a near tie.
    chosen = rows[np.arange(STEPS), reply.token_ids]
    assert (rows.max(axis=-1) - chosen).max() < 0.02
    np.testing.assert_allclose(reply.logprobs, chosen, atol=0.02)


def heads(queries, kv, size, **rest):
    return {"num_attention_heads": queries, "num_key_value_heads": kv, "head_dim": size, **rest}


WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
MODELS = {
    "llama": ("Llama", {}),
    "llama-biases": ("Llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-2}),
    "llama-tied": ("Llama", {"tie_word_embeddings": True}),
    "mistral": ("Mistral", {"sliding_window": None}),
    "mistral-window": ("Mistral", {"sliding_window": 20}),
    "mistral-wide-window": ("Mistral", {"sliding_window": 270}),
    "qwen2": ("Qwen2", {}),
    "qwen2-window": ("Qwen2", WINDOW),
    "qwen3": ("Qwen3", {"tie_word_embeddings": True}),
    "qwen3-window-biases": ("Qwen3", WINDOW | {"attention_bias": True}),
    "head-32": ("Llama", heads(16, 1, 32)),
    "head-80": ("Qwen3", heads(3, 3, 80, hidden_size=120, intermediate_size=200)),
    "head-96": ("Qwen2", heads(7, 1, 96, hidden_size=168, intermediate_size=333)),
    "head-128": ("Mistral", heads(10, 2, 128, hidden_size=200)),
    "head-256": ("Qwen3", heads(8, 1, 256)),
    "three-a-group": ("Llama", heads(6, 2, 64, hidden_size=330)),
    "twelve-a-group": ("Qwen2", heads(12, 1, 16, hidden_size=192)),
}


@pytest.mark.parametrize("name", MODELS)
def test_model(tmp_path, device, name):
    family, config = MODELS[name]
    assert_matches(tmp_path, device, tiny.save_model(tmp_path, family, **config))


@pytest.mark.parametrize(
    ("dtype", "stored"), [(torch.float16, "F16"), (torch.bfloat16, "BF16"), (torch.float32, "F32")]
)
def test_sharded_files_of_each_type(tmp_path, device, dtype, stored):
    model = tiny.save_model(tmp_path, "Qwen2", dtype=dtype, shard_size="200KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    with safe_open(shards[0], "pt") as shard:
        assert {shard.get_slice(name).get_dtype() for name in list(shard.keys())} == {stored}
    assert_matches(tmp_path, device, model)


# The prompt is shorter than this and its continuation longer, so decoding crosses it.
TRAINED = {"original_max_position_embeddings": 64}
LONG = TRAINED | {
    "short_factor": np.linspace(1, 2, 32).tolist(),
    "long_factor": np.linspace(1.5, 9, 32).tolist(),
}
ROPES = {
    "default": ("default", {}),
    "linear": ("linear", {"factor": 4.0}),
    "dynamic": ("dynamic", {"factor": 8.0}),
    "yarn": ("yarn", TRAINED | {"factor": 8.0}),
    "yarn-tuned": ("yarn", TRAINED | {"factor": 8.0, "beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}),
    "yarn-mscale": ("yarn", TRAINED | {"factor": 8.0, "mscale": 1.0, "mscale_all_dim": 0.5}),
    "yarn-attention": ("yarn", TRAINED | {"factor": 8.0, "attention_factor": 0.9}),
    "longrope": ("longrope", LONG),
    "longrope-factor": ("longrope", LONG | {"factor": 4.0}),
    "llama3": ("llama3", TRAINED | {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}),
    "proportional": ("proportional", {"factor": 2.0, "partial_rotary_factor": 0.25}),
}


def save_with_rope(folder, name):
    kind, parameters = ROPES[name]
    return tiny.save_model(
        folder,
        "Llama",
        rope_parameters=copy.deepcopy(parameters) | {"rope_type": kind, "rope_theta": 5000.0},
        max_position_embeddings=64 if kind == "dynamic" else 512,
    )


@pytest.mark.parametrize("name", ROPES)
def test_rope_scaling(tmp_path, device, name):
    assert_matches(tmp_path, device, save_with_rope(tmp_path, name))


@pytest.mark.parametrize(
    ("name", "key"), [("default", None), ("linear", "type"), ("yarn", "type"), ("llama3", "rope_type")]
)
def test_older_rope_spelling(tmp_path, device, name, key):
    model = save_with_rope(tmp_path, name)
    kind, parameters = ROPES[name]
    scaling = key and parameters | {key: kind}
    edit_json(tmp_path / "config.json", drop=["rope_parameters"], rope_theta=5000.0, rope_scaling=scaling)
    assert_matches(tmp_path, device, model)


def test_older_config_leaves_out_what_it_can(tmp_path, device):
    model = tiny.save_model(tmp_path, "Llama", **heads(4, 4, 32))
    implied = ["head_dim", "num_key_value_heads", "rope_parameters", "dtype", "tie_word_embeddings"]
    edit_json(tmp_path / "config.json", drop=implied, torch_dtype="float32")
    assert_matches(tmp_path, device, model)


@pytest.mark.parametrize("used", [True, False])
def test_older_qwen2_window_spelling(tmp_path, device, used):
    model = tiny.save_model(tmp_path, "Qwen2", **WINDOW | {"use_sliding_window": used})
    edit_json(tmp_path / "config.json", drop=["layer_types"], sliding_window=20)
    assert_matches(tmp_path, device, model)
