"""A server's pages and memory over many mixed requests, a quarter of whose clients leave midway."""

import argparse
import asyncio
import base64
import collections
import contextlib
import io
import os
import random
from typing import Any

from memory import gpu_mib, host_mib
from PIL import Image
from served import Server, start_server

CONTEXT = 1024
SCHEMA = {"type": "object", "properties": {"rank": {"type": "integer"}}, "required": ["rank"]}
WORDS = ["sister", "letter", "ball", "pride", "walk", "fortune", "the", "and", "her", "was"]


def picture(rng: random.Random) -> dict[str, Any]:
    """One of a few, since new ones would fill their cache, which is meant to grow."""
    Image.new("RGB", (64, 64), (rng.randrange(8) * 32, 0, 0)).save(data := io.BytesIO(), "PNG")
    return {"type": "image_url", "image_url": f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"}


def request(rng: random.Random, sees: bool) -> tuple[str, dict[str, Any]]:
    text = " ".join(rng.choices(WORDS, k=rng.randint(1, 60)))
    messages = [{"role": "user", "content": text}]
    tools = [{"type": "function", "function": {"name": "rate", "parameters": SCHEMA}}]
    chat, tokens = "/v1/chat/completions", rng.randint(1, 48)
    kinds: list[tuple[str, dict[str, Any]]] = [
        (chat, {"messages": messages}),
        (chat, {"messages": messages, "n": 2, "top_logprobs": 5}),
        (chat, {"messages": messages, "json_schema": SCHEMA}),
        (chat, {"messages": messages, "tools": tools, "tool_choice": "required"}),
        (chat, {"messages": [{"role": "user", "content": [picture(rng)] if sees else text}]}),
        ("/v1/completions", {"prompt": text, "echo": True, "logprobs": 1, "stop": "."}),
        ("/v1/completions", {"prompt": [1] * 2 * CONTEXT}),
        ("/v1/messages", {"messages": messages, "model": "any"}),
        ("/v1/responses", {"input": text, "max_output_tokens": tokens, "store": False}),
    ]
    path, body = rng.choice(kinds)
    return path, body | {"max_tokens": tokens, "stream": rng.random() < 0.5}


async def ask(server: Server, rng: random.Random, sees: bool) -> str:
    path, body = request(rng, sees)
    leaves = rng.random() < 0.35  # Some of these get their whole answer first.
    if leaves:
        body |= {"max_tokens": 500, "max_output_tokens": 500, "ignore_eos": True}
    with contextlib.suppress(TimeoutError):
        # Some leave before an answer, and the others after a few of its lines.
        async with (
            asyncio.timeout(rng.uniform(0, 0.5) if leaves else None),
            contextlib.aclosing(server.lines(path, body)) as lines,
        ):
            read, last = [], rng.randint(10, 40) if leaves else None
            async for line in lines:
                read.append(line)
                if len(read) == last:
                    return "left"
            status = read[0].split()[1].decode()
            return "failed midway" if status == "200" and b'"error":{' in b"".join(read) else status
    return "left"


async def soak(server: Server, args: argparse.Namespace) -> None:
    rng = random.Random(0)
    sees = b'"vision":true' in b"".join([line async for line in server.lines("/props")])
    outcomes: collections.Counter[str] = collections.Counter()
    print(f"{'requests':<10}{'used pages':>12}{'host MiB':>10}{'GPU MiB':>10}{'files':>7}{'threads':>9}")
    for _ in range(args.rounds):
        left = iter(range(args.requests // args.rounds))

        async def client(turns: Any = left) -> None:
            for _ in turns:
                outcome = await ask(server, rng, sees)
                outcomes[outcome] += 1

        await asyncio.gather(*(client() for _ in range(args.clients)))
        async with asyncio.timeout(10):
            while (now := await server.metrics())["trelliq_queue_length"] or now["trelliq_running"]:
                await asyncio.sleep(0.01)
        pages = f"{now['trelliq_used_pages']:.0f} of {now['trelliq_pages']:.0f}"
        gpu = "-" if args.device == "cpu" else f"{gpu_mib(args.device):.1f}"
        handles = f"{now['process_open_fds']:>7.0f}{len(os.listdir(f'/proc/{server.process}/task')):>9}"
        print(f"{outcomes.total():<10}{pages:>12}{host_mib(server.process):>10.1f}{gpu:>10}{handles}", flush=True)
    print(dict(outcomes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=8, help="how often to stop and measure")
    args = parser.parse_args()
    # The host's cache of prefixes is kept small, so that it is full early and can't pass for a leak.
    options = ["--context", CONTEXT, "--cache-tokens", 8 * CONTEXT, "--host-cache-mib", 16]
    with start_server(args.folder, "--device", args.device, *options) as server:
        asyncio.run(soak(server, args))


if __name__ == "__main__":
    main()
