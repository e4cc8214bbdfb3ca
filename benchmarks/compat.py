"""One stream's speed through the exllamav3 and exllamav3_opt interfaces, beside Trelliq's own."""

import argparse
import importlib
import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import trelliq
from exllamav3 import Cache, Config, Generator, Model, Tokenizer
from exllamav3.generator import Job
from exllamav3.generator.sampler import (
    CustomSampler,
    DefaultSampler,
    Sampler,
    SS_Sample,
    SS_Temperature,
    SS_TopK,
    SS_TopP,
)
from exllamav3_opt import SlimGenerator

CONTEXT = 4096
PROMPT_TOKENS = 128
# In place of the model's own defaults. Both cases apply the temperature last.
NEUTRAL = {
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "typical_p": 1,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "sampler_order": ["top_k", "top_p", "min_p", "temperature"],
}


class Case(NamedTuple):
    """The same sampling in both interfaces' terms."""

    sampler: Sampler
    options: dict[str, Any]


CASES = {
    "default": Case(DefaultSampler(), NEUTRAL | {"min_p": 0.08, "temperature": 0.8}),
    # text-generation-webui's preset for Qwen3.
    "top-k, top-p": Case(
        CustomSampler([SS_TopK(20), SS_TopP(0.95), SS_Temperature(0.6), SS_Sample()]),
        NEUTRAL | {"top_k": 20, "top_p": 0.95, "temperature": 0.6},
    ),
}

Streamer = Callable[[Case, list[int], int], Iterator[str]]


def native(llm: trelliq.LLM, case: Case, prompt: list[int], tokens: int) -> Iterator[str]:
    for piece in llm.stream(prompt, max_tokens=tokens, ignore_eos=True, **case.options):
        yield piece.text


def slim(generator: SlimGenerator, case: Case, prompt: list[int], tokens: int) -> Iterator[str]:
    for chunk in generator.stream_tokens(input_ids=[prompt], max_new_tokens=tokens, sampler=case.sampler):
        yield chunk.text


def queued(generator: Generator, case: Case, prompt: list[int], tokens: int) -> Iterator[str]:
    """As text-generation-webui drives it."""
    generator.enqueue(Job(input_ids=[prompt], max_new_tokens=tokens, sampler=case.sampler))
    while generator.num_remaining_jobs():
        for event in generator.iterate():
            yield event.get("text", "")


def speed(stream: Streamer, case: Case, vocab_size: int, tokens: int) -> float:
    """Over the whole call, with a prompt that isn't cached, so that all of an interface's work counts."""
    prompt = random.choices(range(vocab_size), k=PROMPT_TOKENS)
    start = time.perf_counter()
    "".join(stream(case, prompt, tokens))
    return tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tokens", type=int, default=256, help="in each reply")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--torch", action="store_true", help="import it, so that events hold tensors")
    args = parser.parse_args()
    if args.torch:
        importlib.import_module("torch")
    baselines: dict[str, float] = {}

    def report(interface: str, stream: Streamer) -> None:
        for name, case in CASES.items():
            speed(stream, case, config.vocab_size, min(args.tokens, 16))  # Warms up.
            speeds = [speed(stream, case, config.vocab_size, args.tokens) for _ in range(args.runs)]
            median = statistics.median(speeds)
            spread = f"{min(speeds):,.1f} to {max(speeds):,.1f}"
            share = median / baselines.setdefault(name, median)
            print(f"{interface:<16}{name:<14}{median:>10,.1f}{spread:>24}{share:>11.1%}", flush=True)

    config = Config.from_directory(args.folder)
    with trelliq.load(args.folder, args.device, context=CONTEXT, progress=False) as llm:
        device = llm.device
        print(f"{device:<16}{'sampler':<14}{'tokens/s':>10}{'range':>24}{'of native':>11}")
        report("llm.stream", partial(native, llm))

    model = Model.from_config(config)
    cache = Cache(model, max_num_tokens=CONTEXT)
    model.load(device=device)
    tokenizer = Tokenizer.from_config(config)
    report("SlimGenerator", partial(slim, SlimGenerator(model, cache, tokenizer)))
    report("Generator", partial(queued, Generator(model, cache, tokenizer)))
    model.unload()


if __name__ == "__main__":
    main()
