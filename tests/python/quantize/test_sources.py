"""Each family, type of weights and option, on random models."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
import tiny_vision
import trelliq
from converting import IDS, QUICK, SMALLEST, divergence, layout, rates, read_json
from support import assert_close, copy_model, edit_json

EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
DELTA = {
    "layer_types": ["linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
# A random model at 6 bits is about a tenth of this from its source, and one with a wrong matrix a hundred times.
SIX_BIT_KL = 0.02

FAMILIES = {
    "mistral-window-f16": ("Mistral", {"sliding_window": 20, "dtype": torch.float16}),
    "qwen2-biases": ("Qwen2", {"shard_size": "100KB"}),
    "qwen3-tied": ("Qwen3", {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
    "qwen3-moe": ("Qwen3Moe", EXPERTS),
    "qwen3-next": ("Qwen3Next", DELTA | EXPERTS | {"shared_expert_intermediate_size": 32}),
    "mixtral-stacked": ("Mixtral", {"stacked": True, "num_local_experts": 2}),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_family(tmp_path, device, name):
    family, config = FAMILIES[name]
    source, output = tmp_path / "source", tmp_path / "output"
    tiny.save_model(source, family, **SMALLEST | config)
    assert trelliq.convert(source, output, 6, device=device, **QUICK).bits_per_weight <= 6.2
    assert divergence(output, source, device) < SIX_BIT_KL
    stored = layout(output)
    assert "lm_head.trellis" in stored
    assert {kind for tensor, (kind, _) in stored.items() if "linear_attn" not in tensor} <= {
        "I16",
        "I32",
        "F16",
        "BF16",
    }
    assert all(kind == "F16" and shape[0] % 128 == 0 for tensor, (kind, shape) in stored.items() if ".bias" in tensor)
    assert not (output / "model.safetensors.index.json").exists()
    if family == "Mixtral":
        assert stored["model.layers.0.block_sparse_moe.gate.weight"] == ("F16", [2, 64])
        assert "model.layers.0.block_sparse_moe.experts.1.w3.trellis" in stored


ONE_LAYER = {"num_hidden_layers": 1, "intermediate_size": 96, "num_attention_heads": 2}
SEEING = {
    "gemma3": ({"layer_types": ["sliding_attention"]}, {"num_hidden_layers": 1}, "language_model.lm_head"),
    "ministral3": ({}, {"num_hidden_layers": 1}, "language_model.lm_head"),
    "qwen2.5-vl": ({"num_attention_heads": 4}, {"depth": 2}, "lm_head"),
    "qwen3-vl-moe": (EXPERTS, {"depth": 1, "deepstack_visual_indexes": []}, "lm_head"),
}


def picture_logits(folder, device):
    with trelliq.load(folder, device, context=512) as llm:
        return llm.logits(llm.prompt(tiny_vision.ask(tiny_vision.image_part(tiny_vision.picture(64, 64)), "the")))


def assert_near(source, output, device):
    expected = picture_logits(source, device)
    assert np.linalg.norm(picture_logits(output, device) - expected) < 0.1 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", SEEING)
def test_a_tower_is_kept(tmp_path, device, name):
    text, vision, head = SEEING[name]
    source, output = tmp_path / "source", tmp_path / "output"
    tiny_vision.save_model(source, name, ONE_LAYER | text, vision, tie_word_embeddings=True)
    trelliq.convert(source, output, 6, device=device, **QUICK)
    assert_near(source, output, device)
    assert f"{head}.trellis" in layout(output)
    tower = {tensor: kind for tensor, kind in layout(source).items() if "vis" in tensor or "projector" in tensor}
    assert tower
    assert tower.items() <= layout(output).items()


def test_a_tower_and_the_embedding_are_quantized_if_asked(tmp_path, device):
    source, output = tmp_path / "source", tmp_path / "output"
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "deepstack_visual_indexes": []}
    tiny_vision.save_model(source, "qwen3-vl", ONE_LAYER, tower)
    trelliq.convert(source, output, 6, tower_bits=7, embedding_bits=8, head_bits=16, device=device, **QUICK)
    assert_near(source, output, device)
    stored = layout(output)
    assert stored["model.visual.blocks.0.attn.k_proj.trellis"] == ("I16", [8, 8, 112])
    assert not any("qkv" in name or "embed_tokens.weight" in name for name in stored)
    assert stored["lm_head.weight"] == ("F16", [384, 128])
    about = read_json(output / "config.json")["quantization_config"]
    assert (about["vision_bits"], about["embedding_bits"], about["head_bits"]) == (7, 8, 16)


@pytest.mark.parametrize("bits", [1, 3, 8])
def test_a_quantized_embedding_is_read_as_the_format_says(tmp_path, device, bits):
    model = tiny.save_model(tmp_path, "Llama", **SMALLEST | {"hidden_size": 300})
    random = np.random.default_rng(bits)
    symbols = random.integers(2**bits, size=(tiny.VOCABULARY, 2, 256), dtype=np.uint32)
    scales = random.uniform(0.1, 0.2, (tiny.VOCABULARY, 2, 1)).astype(np.float16)
    signs = random.choice([-1, 1], (2, 256)).astype(np.float16)
    stream = (symbols[..., None] >> np.arange(bits) & 1).astype(np.uint8).reshape(tiny.VOCABULARY, 2, -1)
    words = np.concatenate([scales.view(np.int16), np.packbits(stream, -1, "little").view(np.int16)], axis=-1)

    states = sum(np.roll(symbols, back, axis=-1) << bits * back for back in range(-(-16 // bits))) % 2**16
    sums = (states * np.uint32(0x83DCD12D)).view(np.uint8).reshape(*states.shape, 4).sum(axis=-1)
    scale, offset = np.uint16([0x1EEE, 0xC931]).view(np.float16).astype(float)
    hadamard = np.array([[(-1) ** (i & j).bit_count() for j in range(256)] for i in range(256)]) / 16
    table = (((sums + 1024) * scale + offset) * scales @ hadamard * signs).reshape(tiny.VOCABULARY, -1)[:, :300]
    model.model.embed_tokens.weight.data = torch.tensor(table).float()

    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.embed_tokens.weight"]
    tensors["model.embed_tokens.trellis"] = torch.tensor(words.reshape(tiny.VOCABULARY, -1))
    save_file(tensors | {"model.embed_tokens.signs": torch.tensor(signs)}, tmp_path / "model.safetensors")
    with trelliq.load(tmp_path, device, context=128) as llm:
        assert_close(tiny.logits(model, IDS[0]), llm.logits(IDS[0]))


FP8 = {
    "blocks": ({"quant_method": "fp8", "weight_block_size": [40, 24]}, "_scale_inv", (40, 24)),
    "channels": ({"quant_method": "compressed-tensors", "format": "float-quantized"}, "_scale", (1, 4096)),
    "tensors": ({"quant_method": "modelopt", "quant_algo": "FP8"}, "_scale", (4096, 4096)),
}


def save_as_fp8(source, target, style):
    """Also returns the weights that it stands for."""
    config, ending, (height, width) = FP8[style]
    edit_json(copy_model(source, target) / "config.json", quantization_config=config)
    tensors = load_file(source / "model.safetensors")
    meant = dict(tensors)
    for name, weights in list(tensors.items()):
        if "proj" not in name:
            continue
        *stack, rows, columns = weights.shape
        scales = torch.rand(*stack, -(-rows // height), -(-columns // width)) / 100 + 0.005
        spread = scales[..., torch.arange(rows) // height, :][..., torch.arange(columns) // width]
        tensors[name] = (weights / spread).to(torch.float8_e4m3fn)
        tensors[name + ending] = scales.squeeze() if style == "tensors" else scales
        tensors[name.removesuffix(".weight") + ".input_scale"] = torch.tensor(1.0) if not stack else None
        meant[name] = (tensors[name].float() * spread).bfloat16()
    save_file({name: value for name, value in tensors.items() if value is not None}, target / "model.safetensors")
    return meant


@pytest.mark.parametrize("style", FP8)
def test_fp8_is_expanded(tmp_path, style):
    plain, fp8 = tmp_path / "plain", tmp_path / "fp8"
    tiny.save_model(plain, "Qwen3Moe", stacked=style == "blocks", **SMALLEST | EXPERTS)
    save_file(save_as_fp8(plain, fp8, style), plain / "model.safetensors")
    with trelliq.load(plain, "cpu", context=128) as expected, trelliq.load(fp8, "cpu", context=128) as ours:
        assert np.array_equal(ours.logits(IDS[0]), expected.logits(IDS[0]))


def test_an_fp8_source(smallest, tmp_path):
    source, output = tmp_path / "fp8", tmp_path / "output"
    save_as_fp8(smallest, source, "blocks")
    trelliq.convert(source, output, 6, **QUICK)
    assert divergence(output, source) < SIX_BIT_KL
    assert not any("scale" in name for name in layout(output))
    assert read_json(output / "config.json")["quantization_config"]["original_quantization_config"] == FP8["blocks"][0]

    tensors = load_file(source / "model.safetensors")
    name = "model.layers.0.mlp.up_proj.weight_scale_inv"
    save_file(tensors | {name: torch.ones(5, 7)}, source / "model.safetensors")
    with pytest.raises(trelliq.CheckpointError, match=r"weight_scale_inv.*\[5, 7\]"):
        trelliq.load(source)
    del tensors[name]
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(trelliq.CheckpointError, match="has no scales"):
        trelliq.load(source)


def test_rates_follow_the_options(smallest, tmp_path):
    def convert(bits, **options):
        output = tmp_path / str(len(list(tmp_path.iterdir())))
        trelliq.convert(smallest, output, bits, head_bits=16, **QUICK | options)
        return sorted(rates(output).values()), divergence(output, smallest)

    low, halves, mixed = convert(1.5), convert(2.5, half_rates=True), convert(4.3)
    assert low[0] == [1, 1, 1, 1, 2, 2, 2]
    assert halves[0] == [2.5] * 7
    assert sum(mixed[0]) == 30
    assert low[1] > halves[1] > mixed[1]


def test_an_expert_that_is_never_chosen_is_still_usable(tmp_path):
    source, output = tmp_path / "source", tmp_path / "output"
    tiny.save_model(source, "Qwen3Moe", **SMALLEST | EXPERTS | {"num_experts_per_tok": 1})
    router = "model.layers.0.mlp.gate.weight"
    tensors = load_file(source / "model.safetensors")
    save_file(tensors | {router: torch.zeros(2, 64)}, source / "model.safetensors")  # A tie goes to the first.
    trelliq.convert(source, output, 6, **QUICK)
    for folder in (source, output):
        stored = load_file(folder / "model.safetensors")
        swapped = {
            name.replace("experts.0", "experts.x")
            .replace("experts.1", "experts.0")
            .replace("experts.x", "experts.1"): value
            for name, value in stored.items()
        }
        save_file(swapped, folder / "model.safetensors")
    assert divergence(output, source) < SIX_BIT_KL


def test_shards_have_an_index(smallest, tmp_path):
    trelliq.convert(smallest, tmp_path, 6, shard_size="64KiB", **QUICK)
    index = read_json(tmp_path / "model.safetensors.index.json")["weight_map"]
    files = {path.name: load_file(path) for path in tmp_path.glob("*.safetensors")}
    assert sorted(files) == [f"model-0000{number}-of-00004.safetensors" for number in (1, 2, 3, 4)]
    assert all(
        sum(value.nbytes for value in tensors.values()) <= 2**16
        for name, tensors in files.items()
        if "model.embed_tokens.weight" not in tensors
    )
    assert index == {name: file for file, tensors in files.items() for name in tensors}
    assert divergence(tmp_path, smallest) < SIX_BIT_KL


def test_fit_takes_what_the_card_has_left(smallest, tmp_path, capsys):
    reserve, context = 1536 * 2**20, 400
    cache = context * 2 * 2 * 16 * 2
    trelliq.convert(smallest, tmp_path / "five", 5, **QUICK)
    weights = sum(value.nbytes for value in load_file(tmp_path / "five" / "model.safetensors").values())
    card = reserve + cache + weights + 200
    trelliq.convert(smallest, tmp_path / "fit", fit=card, context=context, **QUICK | {"progress": True})
    assert "5.01 bits a weight fit" in capsys.readouterr().err
    assert sum(rates(tmp_path / "fit").values()) == 5 * 7
    with pytest.raises(trelliq.OutOfMemoryError, match=r"fit in 1.00 GiB: at 1.5 bits.*512 tokens"):
        trelliq.convert(smallest, tmp_path / "never", fit="1GB", **QUICK)
    assert not (tmp_path / "never").exists()
