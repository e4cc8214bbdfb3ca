"""From the engine's events to ExLlamaV3's."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from exllamav3 import _arrays
from exllamav3.cache.cache import PAGE_SIZE
from trelliq import _core

if TYPE_CHECKING:
    from exllamav3.generator.job import Job
    from exllamav3.tokenizer import Tokenizer

Event: TypeAlias = dict[str, Any]

_REASONS = {
    None: "max_new_tokens",
    _core.StopCause.token: "stop_token",
    _core.StopCause.string: "stop_string",
    _core.StopCause.constraint: "end_filter",
    _core.StopCause.loop: "loop_detected",
}


class Translator:
    """Makes one job's events. They are the same however many tokens the engine has merged for a slow reader.

    Each token that releases text gets an event, since text-generation-webui counts events. Those that release none wait
    for it, since TabbyAPI drops the tokens of an event without text.
    """

    def __init__(self, job: Job, tokenizer: Tokenizer, *, drafts: bool) -> None:
        self._job = job
        self._tokenizer = tokenizer
        self._drafts = drafts
        self._common: Event = {"job": job, "stage": "streaming", "serial": job.serial_number, "eos": False}
        if job.identifier is not None:
            self._common["identifier"] = job.identifier
        self._computed: int | None = None
        self._prefilling = True
        self._texts: list[str] = []
        # For each token that hasn't been sent; the last three only if the job asks for them.
        self._tokens: list[int] = []
        self._logprobs: list[float] = []
        self._top: list[list[tuple[int, float]]] = []
        self._logits: list[_arrays.Array] = []

    @property
    def started(self) -> bool:
        return self._computed is not None

    def translate(self, source: _core.Event, events: list[Event]) -> None:
        job = self._job
        if self._prefilling:
            self._report_progress(source.usage, events)
        tokens, texts = source.tokens, source.texts
        waiting = len(self._tokens)
        job.new_tokens += len(tokens)
        self._tokens += tokens
        if job.return_probs:
            self._logprobs += source.logprobs
        if job.return_top_tokens:
            self._top += source.top_logprobs
        if job.return_logits:
            self._logits.extend(source.logits)

        # A stop token is never among those that are sent.
        held = int(source.stop_cause is _core.StopCause.token)
        sent = len(tokens) - held
        for text in texts[:sent]:
            waiting += 1
            if text:
                events.append(self._streaming(text, waiting))
                waiting = 0
        if source.finish is not None:
            if texts[-1] or waiting:
                events.append(self._streaming(texts[-1], waiting))
            events.append(self._ending(source))

    def _report_progress(self, usage: _core.Usage, events: list[Event]) -> None:
        if self._computed is None:
            self._computed = self._job.cached_tokens = usage.cached_tokens
            events.append(self._common | {"stage": "started"})
        if usage.computed_tokens > self._computed:
            self._computed = usage.computed_tokens
            progress = {"stage": "prefill", "curr_progress": self._computed, "max_progress": usage.prompt_tokens}
            events.append(self._common | progress)
        self._prefilling = self._computed < usage.prompt_tokens

    def _streaming(self, text: str, count: int) -> Event:
        event = self._common.copy()
        if text:
            event["text"] = text
            self._texts.append(text)
        if count:
            self._move_tokens(count, event)
        return event

    def _move_tokens(self, count: int, event: Event) -> None:
        job = self._job
        event["token_ids"] = _arrays.ids_array(_take(self._tokens, count))
        if job.return_probs:
            event["token_probs"] = _arrays.array(np.exp([_take(self._logprobs, count)]), "float32")
        if width := job.return_top_tokens:
            # The engine leaves out tokens that can't occur.
            pairs = np.array([[top + [(0, -math.inf)] * (width - len(top)) for top in _take(self._top, count)]])
            event["top_k_tokens"] = _arrays.array(pairs[..., 0], "int64")
            event["top_k_probs"] = _arrays.array(np.exp(pairs[..., 1]), "float32")
        if job.return_logits:
            event["logits"] = _arrays.array([_take(self._logits, count)], "float32")

    def _ending(self, source: _core.Event) -> Event:
        job, usage = self._job, source.usage
        job.full_completion, job.is_finished = "".join(self._texts), True
        event: Event = self._common | {
            "eos": True,
            "eos_reason": _REASONS[source.stop_cause],
            "full_completion": job.full_completion,
            "new_tokens": usage.generated_tokens,
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "cached_pages": usage.cached_tokens // PAGE_SIZE,
            "time_enqueued": usage.queued_seconds,
            "time_prefill": max(usage.first_token_seconds - usage.queued_seconds, 0.0),
            "time_generate": usage.decode_seconds,
        }
        if source.stop_cause is _core.StopCause.token:
            token = event["eos_triggering_token_id"] = self._tokens[0]
            [event["eos_triggering_token_str"]] = self._tokenizer._pieces([token])
            event["held"] = {}
            self._move_tokens(1, event["held"])
        elif source.stop_cause is _core.StopCause.string:
            event["eos_triggering_string"] = source.stop_string
        if self._drafts:
            event["accepted_draft_tokens"] = usage.accepted_drafts
            event["rejected_draft_tokens"] = usage.proposed_drafts - usage.accepted_drafts
        return event


def _take(items: list[Any], count: int) -> list[Any]:
    first = items[:count]
    del items[:count]
    return first
