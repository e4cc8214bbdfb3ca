"""`trelliq info`."""

import argparse
import dataclasses
import json

from trelliq import _core
from trelliq._cli import arguments
from trelliq._info import ModelInfo, model_info
from trelliq._load import checked_cache, checked_context
from trelliq._locate import locate
from trelliq._sizes import size
from trelliq._terminal import printable

SUMMARY = "Check a model, and show its family, bit rates and the memory it needs."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument("--context", metavar="N", type=int, help="give the memory for this many tokens")
    arguments.add_cache(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    context = checked_context(args.context)
    cache = checked_cache(args.cache)
    info = model_info(_core.inspect(locate(args.model, args.revision, progress=True), cache))
    if args.json:
        context = context or info.max_context
        memory = {"context": context, "memory_bytes": _memory(info, context)}
        print(json.dumps(dataclasses.asdict(info) | memory, indent=2))
        return
    contexts = [context] if context else sorted({min(tokens, info.max_context) for tokens in (4096, 32768, 2**31)})
    for label, values in _rows(info, contexts).items():
        for index, value in enumerate(values):
            print(f"{'' if index else label:<12}{printable(value)}")


def _rows(info: ModelInfo, contexts: list[int]) -> dict[str, list[str]]:
    groups = [
        f"{group.format}: {group.matrices} matrices, {group.parameters:,} weights" for group in info.layer_formats
    ]
    sampling = [f"{name} {value:g}" for name, value in vars(info.sampling).items()]
    return {
        "Family": [info.architecture],
        "Shape": [f"{info.layers} layers, hidden size {info.hidden_size:,}, vocabulary {info.vocab_size:,}"],
        "Parameters": [f"{info.parameters:,}"],
        "Context": [f"{info.max_context:,} tokens"],
        "Layers": [f"{info.bits_per_weight:.2f} bits a weight", *groups],
        "Head": [info.head_format],
        "Sampling": [", ".join(sampling[:5]), ", ".join(sampling[5:])],
        "Weights": [size(info.weight_bytes)],
        "Cache": [f"{size(info.cache_bytes_per_token)} a token"] if info.cache_bytes_per_token else [],
        "Window": [f"{size(info.window_bytes_per_token)} for each of the last {info.window:,}"] if info.window else [],
        "State": [f"{size(info.state_bytes)} for each request that runs at once"] if info.state_bytes else [],
        "Drafting": ["an MTP layer, which the sizes include"] if info.has_mtp else [],
        "Vision": _vision(info),
        "Memory": [f"{size(_memory(info, tokens))} for the weights and {tokens:,} tokens" for tokens in contexts],
    }


def _vision(info: ModelInfo) -> list[str]:
    if not info.takes_images:
        return []
    kinds = "images and video" if info.takes_video else "images"
    return [f"{kinds}, through a tower of {size(info.tower_bytes)}, which the sizes leave out"]


def _memory(info: ModelInfo, context: int) -> int:
    cache = context * info.cache_bytes_per_token + min(context, info.window) * info.window_bytes_per_token
    return info.weight_bytes + info.state_bytes + cache
