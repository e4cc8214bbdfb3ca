"""Times a full-size Qwen3.5 tower with random weights in Trelliq and in transformers, and compares both with fp32."""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

import trelliq

TOKENS = ["<|end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TOWER = {
    "hidden_size": 1152,
    "num_heads": 16,
    "intermediate_size": 4304,
    "patch_size": 16,
    "num_position_embeddings": 2304,
    "out_hidden_size": 5120,
}
# It never runs, so it is as small as the tower's output allows.
TEXT = {
    "hidden_size": TOWER["out_hidden_size"],
    "vocab_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "layer_types": ["full_attention"],
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "eos_token_id": 0,
}
PROCESSOR = {
    "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def save_checkpoint(folder: Path, depth: int, device: torch.device) -> Any:
    """Saves bf16 weights, and returns the tower in fp32 with the same values."""
    ids = {"vision_start_token_id": 1, "vision_end_token_id": 2, "image_token_id": 3, "video_token_id": 4}
    config = transformers.Qwen3_5Config(text_config=TEXT, vision_config=TOWER | {"depth": depth}, **ids)
    torch.manual_seed(0)
    with device:
        model = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)  # Biases start at 0, and norms at 1.
        parameter.copy_(parameter.bfloat16())
    model.save_pretrained(folder, state_dict={name: value.bfloat16() for name, value in model.named_parameters()})
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.add_special_tokens(TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return model.model.visual


def random_images(count: int, side: int) -> list[Image.Image]:
    """Coarse noise under fine, so that patches differ from each other as a photo's do."""
    random = np.random.default_rng(0)
    coarse = random.integers(0, 192, (count, side, side, 3), np.uint8)
    blocks = np.arange(side) // 24
    return [Image.fromarray(one[blocks][:, blocks] + random.integers(0, 64, one.shape, np.uint8)) for one in coarse]


def report(name: str, encode: Callable[[Any], Any], inputs: Sequence[Any], warm_ups: int, exact: torch.Tensor) -> None:
    """`exact` is the answer for the last input."""
    seconds = []
    for one in inputs:
        start = time.perf_counter()
        result = encode(one)
        seconds.append(time.perf_counter() - start)
    timed = [1000 * value for value in seconds[warm_ups:]]
    actual = result.float() if torch.is_tensor(result) else torch.tensor(result, device=exact.device)
    error = (actual.view_as(exact) - exact).norm() / exact.norm()
    print(f"{name:<48}{statistics.median(timed):>12,.2f}{min(timed):>12,.2f}{error:>12.1e}", flush=True)


def compare(folder: Path, args: argparse.Namespace) -> None:
    device = torch.device(args.device)
    processor = transformers.Qwen2VLImageProcessor(**PROCESSOR)
    images = random_images(args.warm_ups + args.runs, args.side)

    def upload(image: Image.Image, dtype: torch.dtype = torch.bfloat16) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = processor(images=image, return_tensors="pt").to(device)
        return inputs["pixel_values"].to(dtype), inputs["image_grid_thw"]

    def run(tower: Any, inputs: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        embeddings: torch.Tensor = tower(inputs[0], grid_thw=inputs[1]).pooler_output
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return embeddings

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = run(save_checkpoint(folder, args.depth, device), upload(images[-1], torch.float32))
    print(f"{args.depth} layers, {args.side} x {args.side} pixels, {len(exact):,} tokens, {args.runs} runs")
    print(f"{'':<48}{'median ms':>12}{'least ms':>12}{'error':>12}")
    if not args.alone:
        model = transformers.Qwen3_5ForConditionalGeneration.from_pretrained(
            folder, dtype=torch.bfloat16, use_kernels=False
        )
        tower = model.model.visual.to(device)
        name = f"transformers {transformers.__version__}, bf16, {tower.config._attn_implementation}"
        report(name, lambda one: run(tower, one), [upload(images[-1])] * len(images), args.warm_ups, exact)
        report("  with its processor and upload", lambda one: run(tower, upload(one)), images, args.warm_ups, exact)
    for kernels in args.kernels:
        options: dict[str, Any] = {
            "kernels": kernels,
            "context": len(exact) + 64,
            "vision": "on",
            "max_image_tokens": len(exact),
        }
        with trelliq.load(folder, args.device, **options) as llm:
            name = f"Trelliq, {kernels} kernels, PIL image to array"
            report(name, lambda one: llm.encode_image(one).embeddings, images, args.warm_ups, exact)
            assert llm.stats().encoded_pictures == len(images), "Some came from the cache."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="where to keep the checkpoint for the run, such as /dev/shm; it takes 1 GB")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--side", type=int, default=1024, help="of the image, in pixels")
    parser.add_argument("--depth", type=int, default=27)
    parser.add_argument("--kernels", nargs="+", default=["auto"])
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--warm-ups", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="don't time transformers: most CPUs are slow in bf16")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder, torch.no_grad():
        compare(Path(folder), args)


if __name__ == "__main__":
    main()
