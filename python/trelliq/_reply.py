"""What a request produces: a whole reply, or a stream of its pieces."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, Self, TypeVar

from trelliq import _core
from trelliq._constraints import Restrictor
from trelliq._errors import Error

_Result = TypeVar("_Result")


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A reply, or a piece of one from a stream. In a piece, the counts and times are the totals so far."""

    text: str
    """Without the stop that ended it, and by default without special tokens."""
    token_ids: list[int]
    """Every sampled token, a final stop token included."""
    logprobs: list[float] | None
    """With `logprobs=True`, one a token: the model's own, before any constraint or sampling step."""
    top_logprobs: list[dict[int, float]] | None
    """With `top_logprobs=n`, for each token the n most likely ids and their log-probabilities, best first."""
    prompt_logprobs: list[float | None] | None
    """With `prompt_logprobs=True`, one a prompt token; the first is None. A stream's first piece has them all."""
    prompt_top_logprobs: list[dict[int, float] | None] | None
    """The same for `top_logprobs`, if both are asked for."""
    finish_reason: Literal["stop", "length", "cancelled"] | None
    """None only in a stream, before its last piece."""
    stop_string: str | None = None
    """The stop string that ended it, if one did."""
    prompt_tokens: int
    cached_tokens: int
    """Prompt tokens reused from an earlier request."""
    proposed_drafts: int
    accepted_drafts: int
    """The drafted tokens that were right. Each spared a step."""
    first_token_seconds: float
    """From submission to the first token."""
    decode_seconds: float
    """From the first token to the latest."""


class Running:
    """A request in the engine, and how to read its events."""

    def __init__(
        self,
        generation: _core.Generation,
        settings: _core.Request,
        restrictor: Restrictor | None,
        *,
        strip_space: bool,
        hidden: Mapping[int, str],
    ) -> None:
        self._hidden = hidden
        self.generation = generation
        self._settings = settings
        self._restrictor = restrictor
        self._strip_space = strip_space
        self._scores_prompt = settings.prompt_logprobs

    def next_piece(self) -> Reply | None:
        event = self._read(self.generation.next)
        return None if event is None else self._reply_from(event)

    def poll(self) -> Reply | None:
        """As `next_piece`, but None in place of waiting."""
        event = self._read(self.generation.poll)
        return None if event is None else self._reply_from(event)

    def finish(self) -> Reply:
        return self._reply_from(self._read(self.generation.finish))

    def cancel(self) -> None:
        self.generation.cancel()

    def _read(self, read: Callable[[], _Result]) -> _Result:
        """Raises a constraint's own exception in place of the engine's report of it."""
        try:
            return read()
        except Error:
            if self._restrictor is None or (failure := self._restrictor.failure) is None:
                raise
        if isinstance(failure, StopIteration):  # It would pass for the end of a stream.
            raise RuntimeError("The constraint raised StopIteration.") from failure
        raise failure

    def _reply_from(self, event: _core.Event) -> Reply:
        usage = event.usage
        lists_top = self._settings.top_logprobs > 0
        scores_prompt, self._scores_prompt = self._scores_prompt, False
        text = event.text
        if self._hidden and not self._hidden.keys().isdisjoint(event.tokens):
            spellings = [*(self._hidden.get(token, "") for token in event.tokens), ""]
            text = "".join(map(str.removesuffix, event.texts, spellings))
        if self._strip_space and text:
            text, self._strip_space = text.removeprefix(" "), False
        finish = event.finish
        if (
            finish == "length"
            and event.tokens
            and self._restrictor
            and self._restrictor.is_completed_by(event.tokens[-1])
        ):
            finish = "stop"
        return Reply(
            text=text,
            token_ids=event.tokens,
            logprobs=event.logprobs if self._settings.logprobs or lists_top else None,
            top_logprobs=[dict(top) for top in event.top_logprobs] if lists_top else None,
            prompt_logprobs=[None, *event.prompt_logprobs] if scores_prompt else None,
            prompt_top_logprobs=[None, *map(dict, event.prompt_top_logprobs)] if scores_prompt and lists_top else None,
            finish_reason=finish,
            stop_string=event.stop_string or None,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            proposed_drafts=usage.proposed_drafts,
            accepted_drafts=usage.accepted_drafts,
            first_token_seconds=usage.first_token_seconds,
            decode_seconds=usage.decode_seconds,
        )


class Stream:
    """An iterator over the pieces of a reply, made by `LLM.stream`. Closing or dropping it cancels the request."""

    def __init__(self, running: Running, *, owner: object) -> None:
        self._running = running
        self._owner = owner  # Dropping the model would close it under the stream.
        self._process = os.getpid()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Reply:
        if os.getpid() != self._process:
            raise Error("A stream can't be read after a fork. Load the model in the child process.")
        try:
            piece = None if self._owner is None else self._running.next_piece()
        except BaseException:
            self.close()
            raise
        if piece is None:
            self.close()
            raise StopIteration
        return piece

    def close(self) -> None:
        """Cancels the request and ends the iteration. Safe from any thread."""
        self._running.cancel()
        self._owner = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
