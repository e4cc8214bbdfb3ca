"""The base class of filters."""

from __future__ import annotations

from typing import TYPE_CHECKING

from exllamav3 import _arrays

if TYPE_CHECKING:
    from exllamav3.generator import Generator, Job
    from exllamav3.tokenizer import Tokenizer


class Filter:
    """Subclasses define `reset`, `accept_token`, `is_completed` and `get_next_logit_mask`.

    The engine calls those on a worker thread, one at a time, while the model computes. A filter never sees a rejected
    draft. After a banned string it is reset, and given the tokens that remain again. It serves one job at a time.

    Args:
        trigger_token: If given, the filter is reset and switched on after this token, whenever it is off.
        prefix_str: For the subclass's own use.
        eos_after_completed: Whether its completion ends the job. If not, it is switched off.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        trigger_token: int | None = None,
        prefix_str: str | None = None,
        eos_after_completed: bool = False,
    ) -> None:
        self.tokenizer = tokenizer
        self.trigger_token = trigger_token
        self.prefix_str = prefix_str
        self.eos_after_completed = eos_after_completed
        self.is_active = trigger_token is None
        self.logits_dtype = _arrays.dtype("float16")
        self.job: Job | None = None
        self.generator: Generator | None = None
        self.vocab_size: int | None = None

    def attach(self, job: Job) -> None:
        """Called when its job is enqueued."""
        self.job = job
        self.generator = job.generator
        self.vocab_size = None if job.generator is None else job.generator.padded_vocab_size

    def reset(self) -> None:
        raise NotImplementedError

    def accept_token(self, token: int) -> None:
        raise NotImplementedError

    def is_completed(self) -> bool:
        """Asked after each token that it accepts."""
        raise NotImplementedError

    def get_next_logit_mask(self) -> _arrays.Array:
        """Floats to add to the logits, of shape [1, vocab_size]; or int32 [1, vocab_size / 32], in which bit t % 32 of
        word t // 32 allows token t. Tokens beyond its end aren't allowed. The array may be reused and changed.
        """
        raise NotImplementedError

    def use_background_worker(self) -> bool:
        """Never asked: all filters run on a worker."""
        return True
