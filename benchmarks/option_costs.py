"""Decoding speed with a JSON schema and with the costlier sampling options, beside plain sampling."""

import argparse
import random
import statistics
from typing import Any

import trelliq

RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "editor", "reader"]},
        "active": {"type": "boolean"},
    },
    "required": ["name", "age", "role", "active"],
    "additionalProperties": False,
}
CASES: dict[str, dict[str, Any]] = {
    "plain": {},
    # Too many records to end early.
    "json_schema": {"json_schema": {"type": "array", "items": RECORD, "minItems": 30}},
    "penalties, DRY": {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "dry_multiplier": 0.8},
    "top_p alone": {"top_k": 0, "top_p": 0.9},
    "top_logprobs=20": {"top_logprobs": 20},
}
PROMPT_TOKENS = 128
REPLY_TOKENS = 128


def speed(llm: trelliq.LLM, streams: int, options: dict[str, Any]) -> float:
    """Streams over the mean step time of the last one to start, so that stalls count."""
    prompts = [random.choices(range(llm.info.vocab_size), k=PROMPT_TOKENS) for _ in range(streams)]
    settings: dict[str, Any] = {"max_tokens": REPLY_TOKENS, "temperature": 0.6, "top_k": 20, "ignore_eos": True}
    last = llm.generate(prompts, **(settings | options))[-1]
    return streams * (len(last.token_ids) - 1) / last.decode_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    args = parser.parse_args()
    print(f"{'tokens/s':<18}" + "".join(f"{f'{streams} at once':>12}" for streams in args.streams))
    with trelliq.load(args.model, args.device) as llm:
        for name, options in CASES.items():
            # The first run warms up.
            runs = [[speed(llm, streams, options) for _ in range(4)][1:] for streams in args.streams]
            print(f"{name:<18}" + "".join(f"{statistics.median(speeds):>12,.0f}" for speeds in runs), flush=True)


if __name__ == "__main__":
    main()
