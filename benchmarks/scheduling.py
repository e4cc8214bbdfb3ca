"""The engine's scheduling time and the host's memory, for a request, as the queue grows."""

import argparse
import random
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import trelliq

SHARED_TOKENS = 128
OWN_TOKENS = 64
REPLY_TOKENS = 32
CONTEXT = 4096


def resident_bytes() -> int:
    return int(re.findall(r"VmRSS:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def measure(model: str, device: str, count: int) -> tuple[float, float]:
    """Seconds and bytes, a request. All are queued at once, and every tenth is cancelled."""
    ids = random.Random(0)
    with trelliq.load(model, device, context=CONTEXT, host_cache_bytes=0, progress=False) as llm:

        def tokens(length: int) -> list[int]:
            return ids.choices(range(llm.info.vocab_size), k=length)

        # Touches all of the cache and the working memory, so that they don't count as growth.
        llm.generate([tokens(64) for _ in range(CONTEXT // 64)], max_tokens=2)
        shared = tokens(SHARED_TOKENS)
        prompts = [shared + tokens(OWN_TOKENS) for _ in range(count)]
        seconds, before = llm.stats().scheduling_seconds, resident_bytes()
        streams = [llm.stream(prompt, max_tokens=REPLY_TOKENS, ignore_eos=True) for prompt in prompts]
        for stream in streams[::10]:
            stream.close()
        peak = resident_bytes()
        while (stats := llm.stats()).running or stats.waiting:
            time.sleep(0.01)
            peak = max(peak, resident_bytes())
        return (stats.scheduling_seconds - seconds) / count, (peak - before) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--counts", type=int, nargs="+", default=[100, 1000])
    args = parser.parse_args()
    print(f"{'requests':>8}{'µs each':>10}{'KiB each':>10}")
    for count in args.counts:
        with ProcessPoolExecutor(1) as process:  # A fresh heap for each.
            seconds, size = process.submit(measure, args.model, args.device, count).result()
        print(f"{count:>8,}{seconds * 1e6:>10,.0f}{size / 1024:>10.1f}", flush=True)


if __name__ == "__main__":
    main()
