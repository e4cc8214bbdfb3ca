"""`trelliq info`."""

import argparse
import dataclasses
import json
from pathlib import Path

from trelliq import _core
from trelliq._cli import arguments
from trelliq._drafting import drafting_for
from trelliq._errors import DeviceError, OutOfMemoryError
from trelliq._info import ModelInfo, model_info
from trelliq._load import cache_options, device_options, model_options, vision_options
from trelliq._locate import locate
from trelliq._placement import DevicePlan, MemoryPlan, memory_plan, placement_options
from trelliq._sizes import size
from trelliq._terminal import printable

SUMMARY = "Check a model, and show its family, bit rates, the memory it needs and where it would run."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    arguments.add_placement(parser)
    group = parser.add_argument_group("memory")
    arguments.add_memory(group)
    group.add_argument("--draft", metavar="D", default="auto", help="auto, off, mtp, ngram or a small model")


def run(args: argparse.Namespace) -> None:
    options = model_options(
        device_options(args.device, args.kernels, args.threads),
        placement_options(**arguments.placement(args)),
        cache_options(args.context, args.cache, None, args.cache_tokens, args.max_sequences),
        drafting_for(args.draft, progress=True),
        vision_options(args.vision, args.max_image_tokens),
    )
    folder = locate(args.model, args.revision, progress=True)
    info = model_info(_core.inspect(folder, args.cache))
    plan, refusal = _plan(folder, options, insist=_chooses_devices(args))
    if args.json:
        context = args.context or info.max_context
        memory = {"context": context, "memory_bytes": _memory(info, context)}
        planned = {"plan": plan and dataclasses.asdict(plan), "no_plan_reason": refusal}
        print(json.dumps(dataclasses.asdict(info) | memory | planned, indent=2))
        return
    usual_contexts = sorted({min(tokens, info.max_context) for tokens in (4096, 32768, 2**31)})
    rows = _rows(info, [args.context] if args.context else usual_contexts)
    for label, values in (*rows.items(), *(_plan_rows(plan) if plan else [("Plan", [f"None. {refusal}"])])):
        for index, value in enumerate(values):
            print(f"{'' if index else label:<12}{printable(value)}")


def _chooses_devices(args: argparse.Namespace) -> bool:
    return args.device != "auto" or any((args.gpu_split, args.reserve_per_device, not args.offload))


def _plan(folder: Path, options: _core.ModelOptions, *, insist: bool) -> tuple[MemoryPlan | None, str]:
    """A model that this machine can't run is still worth describing, unless the question was whether it can."""
    try:
        return memory_plan(_core.plan_memory(folder, options)), ""
    except (DeviceError, OutOfMemoryError) as error:
        if insist:
            raise
        return None, str(error)


def _plan_rows(plan: MemoryPlan) -> list[tuple[str, list[str]]]:
    cache = f" in a cache of {plan.cache_tokens:,}" if plan.cache_tokens - plan.context >= 64 else ""
    requests = f"up to {plan.max_sequences} requests at once" if plan.max_sequences > 1 else "one request at a time"
    lines = [f"a context of {plan.context:,} tokens{cache}, and {requests}"]
    if plan.host_cache_bytes:
        lines.append(f"up to {size(plan.host_cache_bytes)} more on the host, for cached prefixes")
    devices = [(device.device, _device_lines(device)) for device in plan.devices]
    return [("Plan", lines), *devices, ("Warning", [plan.warning] if plan.warning else [])]


def _device_lines(device: DevicePlan) -> list[str]:
    parts = {
        "weights": device.weight_bytes,
        "cache": device.cache_bytes,
        "working": device.working_bytes,
        "tower": device.tower_bytes,
    }
    sizes = ", ".join(f"{name} {size(count)}" for name, count in parts.items() if count)
    return [f"{device.role} ({device.description})", f"{size(device.total_bytes)}: {sizes}"]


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
        "Memory": [
            f"{size(_memory(info, tokens))} for the weights and {tokens:,} tokens, before working memory"
            for tokens in contexts
        ],
    }


def _vision(info: ModelInfo) -> list[str]:
    if not info.takes_images:
        return []
    kinds = "images and video" if info.takes_video else "images"
    return [f"{kinds}, through a tower of {size(info.tower_bytes)}, which the sizes leave out"]


def _memory(info: ModelInfo, context: int) -> int:
    cache = context * info.cache_bytes_per_token + min(context, info.window) * info.window_bytes_per_token
    return info.weight_bytes + info.state_bytes + cache
