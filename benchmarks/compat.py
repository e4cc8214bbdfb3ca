"""One stream's speed through the exllamav3 and exllamav3_opt interfaces, beside Trelliq's own."""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Iterator

import torch

import trelliq
from exllamav3 import Cache, Config, Generator, Model, Tokenizer
from exllamav3.generator import Job
from exllamav3.generator.sampler import CustomSampler, SS_Sample, SS_Temperature, SS_TopK, SS_TopP
from exllamav3_opt import SlimGenerator

CONTEXT = 4096
PROMPT_TOKENS = 128
# text-generation-webui's preset for Qwen3, in its default order.
TOP_K, TOP_P, TEMPERATURE = 20, 0.95, 0.6

Streamer = Callable[[list[int], int], Iterator[str]]


def sampler() -> CustomSampler:
    return CustomSampler([SS_TopK(TOP_K), SS_TopP(TOP_P), SS_Temperature(TEMPERATURE), SS_Sample()])


def native(llm: trelliq.LLM) -> Streamer:
    def stream(prompt: list[int], tokens: int) -> Iterator[str]:
        for piece in llm.stream(
            prompt,
            max_tokens=tokens,
            ignore_eos=True,
            top_k=TOP_K,
            top_p=TOP_P,
            temperature=TEMPERATURE,
            sampler_order=["min_p", "temperature"],
            # In place of the model's own defaults.
            min_p=0,
            typical_p=1,
            repetition_penalty=1,
            presence_penalty=0,
            frequency_penalty=0,
        ):
            yield piece.text

    return stream


def slim(generator: SlimGenerator) -> Streamer:
    def stream(prompt: list[int], tokens: int) -> Iterator[str]:
        for chunk in generator.stream_tokens(
            input_ids=torch.tensor([prompt]), max_new_tokens=tokens, sampler=sampler()
        ):
            yield chunk.text

    return stream


def queued(generator: Generator) -> Streamer:
    """As text-generation-webui drives it."""

    def stream(prompt: list[int], tokens: int) -> Iterator[str]:
        generator.enqueue(Job(input_ids=torch.tensor([prompt]), max_new_tokens=tokens, sampler=sampler()))
        while generator.num_remaining_jobs():
            for event in generator.iterate():
                yield event.get("text", "")

    return stream


def speed(stream: Streamer, vocab_size: int, tokens: int) -> float:
    """Over the whole call, with a prompt that isn't cached, so that all of an interface's work counts."""
    prompt = random.choices(range(vocab_size), k=PROMPT_TOKENS)
    start = time.perf_counter()
    "".join(stream(prompt, tokens))
    return tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tokens", type=int, default=256, help="in each reply")
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()

    def report(name: str, stream: Streamer, baseline: float | None = None) -> float:
        speed(stream, config.vocab_size, 16)  # Warms up.
        speeds = [speed(stream, config.vocab_size, args.tokens) for _ in range(args.runs)]
        median = statistics.median(speeds)
        spread = f"{min(speeds):,.1f} to {max(speeds):,.1f}"
        print(f"{name:<16}{median:>10,.1f}{spread:>24}{median / (baseline or median):>11.1%}", flush=True)
        return median

    config = Config.from_directory(args.folder)
    with trelliq.load(args.folder, args.device, context=CONTEXT, progress=False) as llm:
        device = llm.device
        print(f"{device:<16}{'tokens/s':>10}{'range':>24}{'of native':>11}")
        baseline = report("llm.stream", native(llm))

    model = Model.from_config(config)
    cache = Cache(model, max_num_tokens=CONTEXT)
    model.load(device=device)
    tokenizer = Tokenizer.from_config(config)
    report("SlimGenerator", slim(SlimGenerator(model, cache, tokenizer)), baseline)
    report("Generator", queued(Generator(model, cache, tokenizer)), baseline)
    model.unload()


if __name__ == "__main__":
    main()
