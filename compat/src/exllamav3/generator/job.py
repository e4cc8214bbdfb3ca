"""A request, as ExLlamaV3's callers describe it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from exllamav3 import _arguments, _arrays
from exllamav3._sampling import apply_sampler
from exllamav3.generator.filter import Filter
from exllamav3.generator.filter._stack import FilterStack
from exllamav3.generator.sampler import DefaultSampler, Sampler
from exllamav3.tokenizer import MMEmbedding
from exllamav3.tokenizer.mm_embedding import checked_embeddings, engine_prompt
from trelliq import ContextError, _checks, _core

if TYPE_CHECKING:
    from exllamav3.generator.generator import Generator


class JobTooLongError(ContextError, AssertionError):
    """Callers know it by the second base class, and by the words "cannot be enqueued"."""


class Job:
    """One prompt, and how to continue it.

    Args:
        input_ids: Of shape [1, n], or a list of one such.
        max_new_tokens: Exactly this many, unless something stops it sooner. None fills the cache.
        min_new_tokens: No stop token is drawn until there are this many. Stop strings still apply.
        max_skips: Not needed: jobs start in the order they came, as soon as their prompts fit.
        stop_conditions: Token ids and strings. The model's end tokens stop it only if they are among them.
        return_top_tokens, return_probs, return_logits: The model's own, before any filter or sampling step.
        token_healing: Draws the prompt's last token again, among those that extend it. It counts as a new token.
        identifier: Anything; it comes back in each event.
        max_rq_tokens: If given, only this many new tokens need fit in the cache, and the job ends when that is full.
            No job reserves pages ahead.
        stop_on_loop: (window, repeats). Ends the job when its last `window` tokens are one passage, that many times or
            more.
    """

    def __init__(
        self,
        input_ids: _arrays.Array,
        max_new_tokens: int | None = None,
        min_new_tokens: int = 0,
        max_skips: int | None = 4,
        sampler: Sampler | None = None,
        seed: int | None = None,
        stop_conditions: Iterable[int | str] | int | str | None = None,
        decode_special_tokens: bool = False,
        return_top_tokens: int | None = 0,
        return_logits: bool = False,
        return_probs: bool = False,
        filters: Sequence[Filter] | None = None,
        token_healing: bool = False,
        identifier: object = None,
        banned_strings: Iterable[str] | None = None,
        embeddings: Sequence[MMEmbedding] | None = None,
        max_rq_tokens: int | None = None,
        stop_on_loop: tuple[int, int] | None = None,
        **kwargs: object,
    ) -> None:
        _arguments.refuse_unknown("Job", kwargs)
        if isinstance(input_ids, list) and len(input_ids) > 1 and getattr(input_ids[0], "ndim", 0) == 2:
            raise _arguments.unsupported("input_ids with several sequences", "give each a job of its own")
        self._ids = _arrays.id_list("input_ids", input_ids)
        if not self._ids:
            raise _checks.invalid("input_ids", "at least one token", input_ids)
        self.max_new_tokens = _count("max_new_tokens", max_new_tokens)
        self.min_new_tokens = _count("min_new_tokens", min_new_tokens) or 0
        self.max_skips = _count("max_skips", max_skips)
        self.max_rq_tokens = _count("max_rq_tokens", max_rq_tokens)
        self.sampler = DefaultSampler() if sampler is None else sampler
        if not isinstance(self.sampler, Sampler):
            raise _checks.invalid("sampler", "a Sampler", sampler)
        self.seed = None if seed is None else _checks.integer("seed", seed, -(2**63), 2**64 - 1)
        self.stop_tokens, self.stop_strings = _stops(stop_conditions)
        self.decode_special_tokens = bool(decode_special_tokens)
        self.return_top_tokens = _checks.integer("return_top_tokens", return_top_tokens or 0, 0, _core.MAX_TOP_LOGPROBS)
        self.return_logits = bool(return_logits)
        self.return_probs = bool(return_probs)
        self.filters = _items(filters)
        if not all(isinstance(each, Filter) for each in self.filters):
            raise _checks.invalid("filters", "a list of Filter objects", filters)
        self.token_healing = bool(token_healing)
        if self.token_healing and any(each.trigger_token is None for each in self.filters):
            raise _arguments.unsupported(
                "token_healing together with filters", "the healed token's text would escape them; leave one out"
            )
        self.identifier = identifier
        self.banned_strings = [text for text in _checks.texts("banned_strings", _items(banned_strings)) if text]
        self.embeddings = checked_embeddings(embeddings)
        self.stop_on_loop = _loop_rule(stop_on_loop) if stop_on_loop else None

        self.generator: Generator | None = None
        self.serial_number: int | None = None
        # These follow the events that have been read.
        self.new_tokens = 0
        self.cached_tokens = 0
        self.full_completion = ""
        self.is_finished = False
        self._generation: _core.Generation | None = None  # While it is in a generator.
        self._stack: FilterStack | None = None

    def __repr__(self) -> str:
        return "<Job, not enqueued>" if self.serial_number is None else f"<Job {self.serial_number}>"

    def constrain_output_now(self, output: str | _arrays.Array) -> None:
        """Makes text or ids the next output, after what the engine has drawn already, and switches the filters off."""
        if self.generator is None:
            raise RuntimeError("This job isn't running. Enqueue it first.")
        if isinstance(output, str):
            output = self.generator.tokenizer.encode(output, encode_special_tokens=True)
        tokens = _checks.token_ids("output", _arrays.id_list("output", output), self.generator._link.info.vocab_size)
        if (generation := self._generation) is not None and tokens:
            if self._stack is not None:
                self._stack.suspended = True  # They might not accept the tokens.
            generation.force(tokens)

    def _request(self, generator: Generator) -> _core.Request:
        """Attaches the job to a generator, and says what the engine is to do."""
        info, context = generator._link.info, generator._link.context
        prompt, media = engine_prompt(self._ids, self.embeddings, info.vocab_size)
        self._check_fits(len(prompt), context)
        settings = self._settings(info.vocab_size, context)
        self.generator = generator
        self.new_tokens, self.full_completion, self.is_finished = 0, "", False
        for each in self.filters:
            each.attach(self)
        self._stack = FilterStack(self.filters, info.vocab_size) if self.filters else None
        return settings.for_prompt(prompt, media, self._stack)

    def _settings(self, vocab_size: int, context: int) -> _core.Request:
        """All of the request but its prompt and filters."""
        request = _core.Request()
        request.max_tokens = self.max_new_tokens
        request.min_tokens = min(self.min_new_tokens, context if self.max_new_tokens is None else self.max_new_tokens)
        apply_sampler(request, self.sampler, vocab_size)
        request.seed = None if self.seed is None else self.seed % 2**64
        request.ignore_eos = True
        request.stop_tokens = [token for token in self.stop_tokens if 0 <= token < vocab_size]
        request.stop_strings = sorted(self.stop_strings)
        request.banned_strings = self.banned_strings
        request.token_healing = self.token_healing
        request.special_text = self.decode_special_tokens
        request.logprobs = self.return_probs
        request.top_logprobs = self.return_top_tokens
        request.logits = self.return_logits
        request.progress = True
        if self.stop_on_loop:
            request.stop_on_loop = _core.LoopRule(*self.stop_on_loop)
        return request

    def _check_fits(self, prompt_tokens: int, context: int) -> None:
        limits = [limit for limit in (self.max_new_tokens, self.max_rq_tokens or None) if limit is not None]
        wanted = 1 if self.max_new_tokens is None else min(limits)
        if prompt_tokens + wanted > context:
            raise JobTooLongError(
                f"A job of {prompt_tokens} prompt tokens and {wanted} new ones cannot be enqueued, as the cache holds "
                f"{context}. Shorten the prompt, lower max_new_tokens or make a larger cache."
            )


def _count(name: str, value: object) -> int | None:
    return None if value is None else _checks.integer(name, value, 0)


def _items(value: object) -> list[Any]:
    """Of a collection, or of one item that stands alone."""
    value = _checks.plain(value)
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]


def _stops(conditions: object) -> tuple[set[int], set[str]]:
    """None, which a model's list of end tokens may hold, and the empty string never match."""
    tokens, strings = set(), set()
    for item in _items(conditions):
        if isinstance(item, str):
            strings.add(_checks.text("A string in stop_conditions", item))
        elif item is not None:
            tokens.add(_checks.integer("An item of stop_conditions that isn't a string", item, -_checks.INT_MAX))
    return tokens, strings - {""}


def _loop_rule(rule: object) -> tuple[int, int]:
    if not _checks.is_list(rule) or len(rule) != 2:
        raise _checks.invalid("stop_on_loop", "a window and a number of repeats", rule)
    window = _checks.integer("The window of stop_on_loop", rule[0], 2)
    return window, _checks.integer("The repeats of stop_on_loop", rule[1], 2, window)
