"""A request in the engine, read as chunks."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from dataclasses import dataclass

from exllamav3 import Cache
from exllamav3.generator import Job
from exllamav3.tokenizer.mm_embedding import engine_prompt
from trelliq import _core

NO_TOKEN = -1


@dataclass
class StreamChunk:
    text: str
    token_id: int
    """The latest token, or -1 if there was none."""
    eos: bool
    """True for the last chunk, however the reply ends."""


class Reply:
    """It runs from when it is made. `job` only describes it, and is never enqueued."""

    def __init__(self, job: Job, cache: Cache, cancel_flag: threading.Event | None) -> None:
        vocab_size = cache.config.vocab_size
        settings = job._settings(vocab_size, cache.max_num_tokens)
        request = settings.for_prompt(*engine_prompt(job._ids, job.embeddings, vocab_size), None)
        self._cache = cache
        self._resets = cache._resets
        self._cancel_flag = cancel_flag
        self._cancelled = False
        self._token = NO_TOKEN
        self.is_over = False
        [self.generation] = cache._running().submit([request])

    def cancel(self) -> None:
        self._cancelled = True
        self.generation.cancel()

    def read(self) -> Iterator[StreamChunk]:
        """The chunks of the engine's next event, for which it waits."""
        event = None if self._is_unwanted() else self.generation.next()
        if event is None:
            yield self._last("")
            return
        tokens, texts, cause = event.tokens, event.texts, event.stop_cause
        # The token that completes a stop goes with the last chunk.
        plain = len(tokens) - (cause is not None)
        for token, text in zip(tokens[:plain], texts, strict=False):
            # The engine runs ahead of a slow reader, who must not get the rest after asking to stop.
            if self._is_unwanted():
                yield self._last("")
                return
            self._token = token
            if text:
                yield StreamChunk(text, token, False)
        if event.finish is None:
            return
        rest = "" if self._is_unwanted() else "".join(texts[plain:])
        if rest and cause is _core.StopCause.token:
            yield StreamChunk(rest, self._token, False)
            rest = ""
        if tokens:
            self._token = tokens[-1]
        yield self._last(rest)

    def _is_unwanted(self) -> bool:
        flag = self._cancel_flag
        return self._cancelled or self._resets != self._cache._resets or (flag is not None and flag.is_set())

    def _last(self, text: str) -> StreamChunk:
        self.is_over = True
        self.generation.cancel()
        return StreamChunk(text, self._token, True)
