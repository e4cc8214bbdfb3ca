"""KL against the f16 cache, and bytes a token, for each type of cache. The text is the model's own."""

import argparse

import numpy as np
from numpy.typing import NDArray

import trelliq

TYPES = ("fp8", "q8", "q7", "q6", "k8v5", "q5", "q4", "q3", "q2")
QUESTIONS = (
    "Explain how vaccines work.",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Why did the Roman Empire fall?",
)
TOKENS = 1024


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    with trelliq.load(args.model, args.device, context=len(QUESTIONS) * TOKENS + 64) as llm:
        prompts = [llm.tokenizer.encode_chat([{"role": "user", "content": question}]) for question in QUESTIONS]
        replies = llm.generate(prompts, max_tokens=TOKENS, min_tokens=TOKENS, temperature=0.8, top_p=0.95, seed=0)
        texts = [(prompt + reply.token_ids)[:TOKENS] for prompt, reply in zip(prompts, replies, strict=True)]
        exact = [log_softmax(llm.logits(text)) for text in texts]
        print(f"{'cache':<6}{'bytes':>8}{'mean KL':>10}{'top-1':>8}\n{'f16':<6}{llm.info.cache_bytes_per_token:>8,}")
    for cache in TYPES:
        with trelliq.load(args.model, args.device, context=TOKENS, cache=cache) as llm:
            divergences, agreements = [], []
            for text, p in zip(texts, exact, strict=True):
                q = log_softmax(llm.logits(text))
                divergences.append((np.exp(p) * (p - q)).sum(axis=-1).mean())
                agreements.append((p.argmax(axis=-1) == q.argmax(axis=-1)).mean())
            size = llm.info.cache_bytes_per_token
            print(f"{cache:<6}{size:>8,}{np.mean(divergences):>10.2g}{np.mean(agreements):>8.1%}", flush=True)


if __name__ == "__main__":
    main()
