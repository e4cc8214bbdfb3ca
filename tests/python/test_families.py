"""Each family, shape, file layout and RoPE scaling, on random models, against transformers."""

import copy

import numpy as np
import pytest
import torch
from safetensors import safe_open

import tiny
import tiny_vision
import trelliq
from support import assert_close, edit_json, log_softmax, logits_token_by_token

IDS = np.random.default_rng(0).integers(tiny.VOCABULARY, size=300).tolist()
STEPS = 24


def assert_matches(folder, device, model, prompt_tokens=52):
    ids = tiny.without_tied_routes(model, IDS)
    prompt = ids[:prompt_tokens]
    with trelliq.load(folder, device, context=512) as llm:
        reply = llm.generate(prompt, max_tokens=STEPS, temperature=0, ignore_eos=True, logprobs=True)
        short, long = llm.logits(prompt), llm.logits(ids)
    # transformers' dynamic table remembers the longest sequence it has seen, so lengths only grow here.
    assert_close(tiny.logits(model, prompt), short)
    rows = log_softmax(tiny.continuation(model, prompt, STEPS, forced=reply.token_ids))
    assert_close(tiny.logits(model, ids), long)

    # Following our tokens checks every step, even after a near tie.
    steps = min(STEPS, tiny.first_tied_route(model, prompt + reply.token_ids) - prompt_tokens + 1)
    chosen = rows[np.arange(steps), reply.token_ids[:steps]]
    assert (rows[:steps].max(axis=-1) - chosen).max() < 0.02
    np.testing.assert_allclose(reply.logprobs[:steps], chosen, atol=0.02)
    return ids


def assert_matches_both_ways(folder, device, model):
    """Also token by token, with whole rows of logits: state and experts take other paths then."""
    ids = assert_matches(folder, device, model)[:70]
    with trelliq.load(folder, device, context=512) as llm:
        assert_close(tiny.logits(model, ids), logits_token_by_token(llm, ids))


def heads(queries, kv, size, **rest):
    return {"num_attention_heads": queries, "num_key_value_heads": kv, "head_dim": size, **rest}


WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
GEMMA = tiny_vision.GEMMA | {"tie_word_embeddings": False}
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
    "gemma3": ("Gemma3", GEMMA | {"rms_norm_eps": 1e-2}),
    "gemma3-all-windows-tied": ("Gemma3", {"sliding_window": 20}),
    "ministral3": ("Ministral3", tiny_vision.MINISTRAL),
    "ministral3-window": ("Ministral3", tiny_vision.MINISTRAL | {"sliding_window": 20}),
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
    assert_matches(tmp_path, device, tiny.save_model(tmp_path, family, **copy.deepcopy(config)))


def delta_nets(key_heads, value_heads, key_size, value_size, **rest):
    return {
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "num_hidden_layers": 3,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": key_size,
        "linear_value_head_dim": value_size,
        **rest,
    }


HYBRID = delta_nets(2, 4, 32, 32)
ODD_HYBRID = delta_nets(3, 9, 16, 24, linear_conv_kernel_dim=2, **heads(3, 1, 48, hidden_size=120))
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "partial_rotary_factor": 0.5}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 80}
HYBRIDS = {
    "qwen3.5": HYBRID,
    "qwen3.5-multimodal-tied": HYBRID | {"multimodal": True, "tie_word_embeddings": True, "dtype": torch.bfloat16},
    "qwen3.5-odd-biases": ODD_HYBRID | {"attention_bias": True, "rms_norm_eps": 1e-2},
    "qwen3.5-yarn": delta_nets(1, 3, 128, 128, rope_parameters=YARN, **heads(2, 1, 256)),
}
MIXTURES = {
    "qwen3.5-moe": ("Qwen3_5Moe", HYBRID | SHARED),
    "qwen3.5-moe-multimodal": ("Qwen3_5Moe", HYBRID | SHARED | {"multimodal": True}),
    "qwen3.5-moe-stacked": ("Qwen3_5Moe", HYBRID | SHARED | {"stacked": True, "dtype": torch.bfloat16}),
    "qwen3-next": ("Qwen3Next", HYBRID | SHARED),
    "qwen3-next-odd": ("Qwen3Next", ODD_HYBRID | SHARED | {"norm_topk_prob": False, "mlp_only_layers": [1]}),
    "qwen3-moe": ("Qwen3Moe", EXPERTS),
    "qwen3-moe-sparse-window": ("Qwen3Moe", EXPERTS | WINDOW | {"decoder_sparse_step": 2, "norm_topk_prob": True}),
    "mixtral": ("Mixtral", {}),
    "mixtral-stacked-window": ("Mixtral", {"stacked": True, "sliding_window": 20, "num_experts_per_tok": 3}),
}


@pytest.mark.parametrize("name", HYBRIDS)
def test_hybrid(tmp_path, device, name):
    assert_matches_both_ways(tmp_path, device, tiny.save_model(tmp_path, "Qwen3_5", **copy.deepcopy(HYBRIDS[name])))


@pytest.mark.parametrize("name", MIXTURES)
def test_experts(tmp_path, device, name):
    family, config = MIXTURES[name]
    model = tiny.save_model(tmp_path, family, **config)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        stacked = any(tensor.endswith("experts.gate_up_proj") for tensor in list(file.keys()))
    assert stacked == config.get("stacked", False)
    assert_matches_both_ways(tmp_path, device, model)


def test_hybrid_without_attention(tmp_path, device):
    # transformers has no cache for such a model.
    model = tiny.save_model(tmp_path, "Qwen3_5", **HYBRID | {"layer_types": 3 * ["linear_attention"]}, use_cache=False)
    with trelliq.load(tmp_path, device) as llm:
        assert_close(tiny.logits(model, IDS), llm.logits(IDS))


def test_older_hybrid_spelling(tmp_path, device):
    rope = {"rope_theta": 5000.0, "partial_rotary_factor": 0.5}
    model = tiny.save_model(tmp_path, "Qwen3Next", **HYBRID, num_experts=0, rope_parameters=dict(rope))
    edit_json(tmp_path / "config.json", drop=["layer_types", "rope_parameters"], full_attention_interval=2, **rope)
    assert_matches(tmp_path, device, model)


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


@pytest.mark.parametrize("draft", [False, True])
def test_phi3_starts_again_beyond_its_trained_length(tmp_path, device, draft):
    rope = copy.deepcopy(LONG) | {"rope_type": "longrope", "rope_theta": 5000.0}
    sizes = heads(2, 1, 64, hidden_size=128, max_position_embeddings=512, pad_token_id=0)
    model = tiny.save_model(tmp_path, "Phi3", rope_parameters=rope, **sizes, **TRAINED)
    # The replies cross it late, early, at once and not at all.
    prompts = [IDS[:length] for length in (53, 61, 64, 65, 20)]
    with trelliq.load(tmp_path, device, context=1024, draft=tmp_path if draft else "off") as llm:
        replies = llm.generate(prompts, max_tokens=16, temperature=0, ignore_eos=True, logprobs=True)
        assert llm.generate(prompts[0] + replies[0].token_ids, max_tokens=1).cached_tokens == 53 + 15
    for prompt, reply in zip(prompts, replies, strict=True):
        rows = [tiny.logits(model, prompt + reply.token_ids[:step])[-1] for step in range(16)]
        np.testing.assert_allclose(reply.logprobs, log_softmax(np.stack(rows))[range(16), reply.token_ids], atol=0.02)
    assert not draft or replies[0].accepted_drafts > 0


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


@pytest.mark.parametrize("older", [False, True])
def test_gemma_rotates_each_type_of_layer_in_its_own_way(tmp_path, device, older):
    scaling = {"rope_type": "linear", "factor": 8.0}
    rope = {"full_attention": scaling | {"rope_theta": 5000.0}, "sliding_attention": {"rope_theta": 70.0}}
    model = tiny.save_model(tmp_path, "Gemma3", **GEMMA, rope_parameters=rope)
    if older:
        spelling = {"rope_theta": 5000.0, "rope_scaling": scaling, "rope_local_base_freq": 70.0}
        edit_json(tmp_path / "config.json", ["rope_parameters", "layer_types"], sliding_window_pattern=2, **spelling)
    assert_matches(tmp_path, device, model)


BESIDE_A_TOWER = {
    "qwen2.5-vl": WINDOW,
    "qwen3-vl": {"attention_bias": True},
    "qwen3-vl-moe": EXPERTS | {"mlp_only_layers": [0]},
}


@pytest.mark.parametrize("name", BESIDE_A_TOWER)
def test_text_beside_a_tower(tmp_path, device, name):
    model = tiny_vision.save_model(tmp_path, name, text=BESIDE_A_TOWER[name]).model
    assert_matches(tmp_path, device, model)
