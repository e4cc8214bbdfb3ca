"""Generating one reply, with no queue to drive."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Generator, Iterable, Sequence
from typing import Any

from exllamav3 import Cache, MMEmbedding, Model, Tokenizer, _arguments, _arrays
from exllamav3.generator import Job
from exllamav3.generator.sampler import ComboSampler, Sampler
from exllamav3_opt._reply import Reply, StreamChunk
from exllamav3_opt.prefix_cache import PrefixCache
from trelliq import ArgumentError, _checks

__all__ = ["SlimGenerator", "StreamChunk"]


class SlimGenerator:
    """Any thread may use it, and replies that overlap are batched.

    Args:
        prefix_cache: It is given each prompt that it misses.
        use_fused_sampling: Samples with `fused_temperature` (0 is greedy) and `fused_top_k` (0 is off), in place of any
            `sampler`.
        compile_lm_head, use_fused_norm: They do nothing, as the engine always does both.
    """

    def __init__(
        self,
        model: Model,
        cache: Cache,
        tokenizer: Tokenizer,
        prefix_cache: PrefixCache | None = None,
        use_fused_sampling: bool = False,
        fused_temperature: float = 1.0,
        fused_top_k: int = 0,
        compile_lm_head: bool = False,
        use_fused_norm: bool = True,
    ) -> None:
        if prefix_cache is not None and not isinstance(prefix_cache, PrefixCache):
            raise _checks.invalid("prefix_cache", "a PrefixCache or None", prefix_cache)
        self.model, self.cache, self.tokenizer, self.prefix_cache = model, model._own(cache), tokenizer, prefix_cache
        self.vocab_size = model.config.vocab_size
        self.max_num_tokens = cache.max_num_tokens
        self._fused = ComboSampler(temperature=fused_temperature, top_k=fused_top_k) if use_fused_sampling else None
        self._replies: weakref.WeakSet[Reply] = weakref.WeakSet()
        self._lock = threading.Lock()

    def generate(self, prompt: str | None = None, *, completion_only: bool = True, **kwargs: Any) -> str:
        """The completion, without the prompt. It takes the arguments of `stream_tokens`."""
        if not completion_only:
            _arguments.warn_unused("completion_only=False", "exllamav3-inference too returns only the completion")
        return "".join(chunk.text for chunk in self.stream_tokens(prompt, **kwargs))

    def stream_tokens(
        self,
        prompt: str | None = None,
        *,
        input_ids: _arrays.Array | None = None,
        max_new_tokens: int = 256,
        sampler: Sampler | None = None,
        stop_conditions: Iterable[int | str] | None = None,
        add_bos: bool = False,
        encode_special_tokens: bool = True,
        embeddings: Sequence[MMEmbedding] | None = None,
        cancel_flag: threading.Event | None = None,
        seed: int | None = None,
    ) -> Generator[StreamChunk, None, None]:
        """Yields a chunk for each token that has text, and one with `eos` at the end. Closing it cancels the reply.

        `input_ids` is used in place of `prompt`. The model's end tokens stop it only if they are in `stop_conditions`.
        """
        if input_ids is None:
            if prompt is None:
                raise ArgumentError("There is nothing to continue. Give a prompt or input_ids.")
            input_ids = self.tokenizer.encode(
                prompt, add_bos=add_bos, encode_special_tokens=encode_special_tokens, embeddings=embeddings
            )
        job = Job(
            input_ids,
            max_new_tokens,
            sampler=self._fused or sampler,
            seed=seed,
            stop_conditions=stop_conditions,
            embeddings=embeddings,
        )
        reply = self._start(job, cancel_flag)
        try:
            while not reply.is_over:
                yield from reply.read()
        finally:
            reply.cancel()

    def reset(self) -> None:
        """Ends the replies that are running. Nothing else passes from one reply to the next."""
        with self._lock:
            for reply in self._replies:
                reply.cancel()

    def _start(self, job: Job, cancel_flag: threading.Event | None = None) -> Reply:
        reply = Reply(job, self.cache, cancel_flag)
        with self._lock:
            self._replies.add(reply)
            if self.prefix_cache is not None and self.prefix_cache.get_cached_length(job._ids) == 0:
                self.prefix_cache._remember(job._ids, job.embeddings)
        return reply
