"""What a request produces: a whole reply, or a stream of its pieces."""

import os
from dataclasses import dataclass
from typing import Literal, Self

from trelliq import _core
from trelliq._errors import Error


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A reply, or a piece of one from a stream. In a piece, the counts and times are the totals so far."""

    text: str
    """Without special tokens, and without the stop that ended it."""
    token_ids: list[int]
    """Every sampled token, a final stop token included."""
    logprobs: list[float] | None
    """With `logprobs=True`, one a token, before temperature and truncation."""
    finish_reason: Literal["stop", "length", "cancelled"] | None
    """None only in a stream, before its last piece."""
    prompt_tokens: int
    cached_tokens: int
    """Prompt tokens reused from an earlier request."""
    accepted_drafts: int
    first_token_seconds: float
    """From submission to the first token."""
    decode_seconds: float
    """From the first token to the latest."""


def reply_from(event: _core.Event, *, logprobs: bool, strip_space: bool) -> Reply:
    usage = event.usage
    return Reply(
        text=event.text.removeprefix(" ") if strip_space else event.text,
        token_ids=event.tokens,
        logprobs=event.logprobs if logprobs else None,
        finish_reason=event.finish,
        prompt_tokens=usage.prompt_tokens,
        # The engine computes every prompt in full and doesn't draft.
        cached_tokens=0,
        accepted_drafts=0,
        first_token_seconds=usage.first_token_seconds,
        decode_seconds=usage.decode_seconds,
    )


class Stream:
    """An iterator over the pieces of a reply, made by `LLM.stream`. Closing or dropping it cancels the request."""

    def __init__(self, generation: _core.Generation, *, owner: object, logprobs: bool, strip_space: bool) -> None:
        self._generation = generation
        self._owner = owner  # Dropping the model would close it under the stream.
        self._process = os.getpid()
        self._logprobs = logprobs
        self._strip_space = strip_space

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Reply:
        if os.getpid() != self._process:
            raise Error("A stream can't be read after a fork. Load the model in the child process.")
        try:
            event = None if self._owner is None else self._generation.next()
        except BaseException:
            self.close()
            raise
        if event is None:
            self.close()
            raise StopIteration
        piece = reply_from(event, logprobs=self._logprobs, strip_space=self._strip_space)
        if self._strip_space and event.text:
            self._strip_space = False
        return piece

    def close(self) -> None:
        """Cancels the request and ends the iteration. Safe from any thread."""
        self._generation.cancel()
        self._owner = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
