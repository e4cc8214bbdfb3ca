"""The speed of streams over HTTP, beside the engine's own for the same requests."""

import argparse
import asyncio
import json
import random
import statistics
import time
from collections.abc import Callable

from served import Server, start_server

import trelliq
from trelliq._options import Options

PROMPT_TOKENS = 128
SAMPLING = Options(temperature=0.6, top_k=20, ignore_eos=True)

Conversations = list[list[dict[str, str]]]


def conversations(decode: Callable[[list[int]], str], vocab_size: int, count: int, seed: str) -> Conversations:
    """None is cached, and both sides get the same ones."""
    rng = random.Random(seed)
    texts = (decode(rng.choices(range(vocab_size), k=PROMPT_TOKENS))[:PROMPT_TOKENS] for _ in range(count))
    return [[{"role": "user", "content": text}] for text in texts]


def engine_speed(llm: trelliq.LLM, batch: Conversations, tokens: int) -> float:
    """As one batch of token ids, with nothing read until the end."""
    prompts = [llm.prompt(messages) for messages in batch]
    start = time.perf_counter()
    replies = llm.generate(prompts, **SAMPLING | Options(max_tokens=tokens))
    return sum(len(reply.token_ids) for reply in replies) / (time.perf_counter() - start)


async def http_speed(server: Server, batch: Conversations, tokens: int) -> tuple[float, float]:
    """From before connecting to the last byte. It also gives the tokens in each event, which grow if a reader lags."""

    async def stream(messages: list[dict[str, str]]) -> tuple[int, int]:
        body = {"messages": messages, "max_tokens": tokens, "stream": True, "stream_options": {"include_usage": True}}
        lines = [line async for line in server.lines("/v1/chat/completions", body | SAMPLING)]
        events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
        return events[-1]["usage"]["completion_tokens"], len(events) - 3

    start = time.perf_counter()
    made, events = map(sum, zip(*await asyncio.gather(*map(stream, batch)), strict=True))
    return made / (time.perf_counter() - start), made / max(events, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--tokens", type=int, default=256, help="in each reply")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()

    context = 4 * PROMPT_TOKENS + args.tokens
    room = context * max(args.clients)
    cases: dict[int, tuple[list[Conversations], float]] = {}
    with trelliq.load(args.folder, args.device, context=context, cache_tokens=room, progress=False) as llm:
        print(f"{llm.device:<8}{'engine':>10}{'HTTP':>10}{'share':>8}{'tokens an event':>18}")
        for clients in args.clients:
            # The first of them warms up.
            batches = [
                conversations(llm.tokenizer.decode, llm.info.vocab_size, clients, f"{clients} {run}")
                for run in range(1 + args.runs)
            ]
            cases[clients] = batches, statistics.median([engine_speed(llm, each, args.tokens) for each in batches][1:])

    options = ["--device", args.device, "--context", context, "--cache-tokens", room]
    with start_server(args.folder, *options) as server:
        for clients, (batches, engine) in cases.items():
            runs = [asyncio.run(http_speed(server, batch, args.tokens)) for batch in batches][1:]
            speed, per_event = sorted(runs)[len(runs) // 2]
            print(f"{clients:<8}{engine:>10,.1f}{speed:>10,.1f}{speed / engine:>8.1%}{per_event:>18.2f}", flush=True)


if __name__ == "__main__":
    main()
