"""Conversions of trained models, against ExLlamaV3's own."""

import importlib.util
import math

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny
import trelliq
from converting import layout, rates, read_json
from support import assert_close, copy_model, edit_json


@pytest.fixture(scope="module")
def decoded(fixtures):
    """Gives a checkpoint's tensors with each trellis decoded, and still padded, by the format's reference."""
    path = fixtures.parent / "spec" / "exl3_reference.py"
    if not path.is_file():
        pytest.skip(f"{path} is absent.")
    spec = importlib.util.spec_from_file_location("exl3_reference", path)
    reference = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(reference)

    def decode(folder):
        tensors = load_file(folder / "model.safetensors")
        for module in [name.removesuffix(".trellis") for name in tensors if name.endswith(".trellis")]:
            assert tensors.pop(f"{module}.mul1").item() % 2**32 == 0x83DCD12D
            parts = [tensors.pop(f"{module}.{part}").numpy() for part in ("trellis", "suh", "svh")]
            tensors[f"{module}.weight"] = torch.tensor(reference.weight(*parts, "mul1").T).float().contiguous()
        return tensors

    return decode


@pytest.fixture(scope="module")
def four_bits(fixtures, device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("four")
    trelliq.convert(fixtures / "llama_source", folder, 4, rows=16, row_tokens=384, device=device, progress=False)
    return folder


def test_it_loses_a_fifth_less_than_exllamav3(fixtures, four_bits, device):
    source = fixtures / "llama_source"
    ours, theirs = trelliq.evaluate(
        [four_bits, fixtures / "llama"], source, text=source / "eval_ids.json", device=device, progress=False
    ).models
    assert theirs.kl == pytest.approx(0.00451, rel=0.01)  # As published with the fixtures.
    assert ours.file_bytes == pytest.approx(theirs.file_bytes, rel=0.001)
    assert ours.kl < 0.8 * theirs.kl


def test_files_are_laid_out_as_exllamav3_does(fixtures, four_bits):
    assert layout(four_bits) == layout(fixtures / "llama")
    for name in ("config.json", "quantization_config.json"):
        ours, theirs = read_json(four_bits / name), read_json(fixtures / "llama" / name)
        theirs.get("quantization_config", theirs).update(quantizer="trelliq", calibration={"rows": 16, "cols": 384})
        assert ours == theirs
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert (four_bits / name).read_bytes() == (fixtures / "llama_source" / name).read_bytes()


def test_the_reference_decodes_the_weights_that_we_run(fixtures, four_bits, decoded, device):
    source = fixtures / "llama_source"
    model = transformers.LlamaForCausalLM.from_pretrained(source, dtype=torch.float32)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    tensors = decoded(four_bits)
    for name, parameter in model.named_parameters():
        weights = tensors[name][tuple(map(slice, parameter.shape))].float()
        assert weights.count_nonzero() == tensors[name].count_nonzero()  # The padding is zeros.
        assert (weights - parameter).norm() <= 0.2 * parameter.norm()
        parameter.data = weights
    ids = read_json(source / "eval_ids.json")[0]
    with trelliq.load(four_bits, device, context=512) as llm:
        assert_close(tiny.logits(model, ids), llm.logits(ids))


def test_a_hybrid_with_experts_and_an_mtp_layer(fixtures, decoded, device, tmp_path):
    original = fixtures / "qwen3_5_moe"
    source = copy_model(original, tmp_path / "source")
    (source / "reference.safetensors").unlink()
    edit_json(source / "config.json", drop=["quantization_config"])
    tensors = decoded(original)
    tensors = {name: value.bfloat16() for name, value in tensors.items()}
    save_file(tensors, source / "model.safetensors")

    output = tmp_path / "output"
    info = trelliq.convert(source, output, 5.5, mtp_bits=6, rows=8, row_tokens=256, device=device, progress=False)
    shapes = [shape for name, (_, shape) in layout(output).items() if "trellis" in name and "model.layers" in name]
    assert 5.45 < sum(map(math.prod, shapes)) / sum(16 * rows * columns for rows, columns, _ in shapes) <= 5.5
    assert info.has_mtp
    assert info.takes_images

    def but_for_rates(folder):
        return {
            name: (kind, shape[:2] if "trellis" in name else shape) for name, (kind, shape) in layout(folder).items()
        }

    assert but_for_rates(output) == but_for_rates(original)
    shared = {}
    for name, bits in rates(output).items():
        layer, _, rest = name.partition(".experts.")
        assert not rest or shared.setdefault((layer, rest.split(".")[1]), bits) == bits
    assert len(set(rates(output).values())) > 1

    # Routes that flip make most of the mean. White noise of the format's error at these rates has a median of 0.00103.
    text = fixtures / "llama_source" / "eval_ids.json"
    assert trelliq.evaluate(output, source, text=text, device=device, progress=False).models[0].kl_median < 0.001
    ids = load_file(original / "reference.safetensors")["input_ids"].tolist()
    with trelliq.load(output, device, context=512, draft="mtp", max_drafts=1, adaptive_drafts=False) as llm:
        reply = llm.generate(ids[:64], max_tokens=128, temperature=0, ignore_eos=True)
    assert reply.accepted_drafts > 25  # About 40 from the original.
