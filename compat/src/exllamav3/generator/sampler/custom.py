"""The steps, and the sampler that is any list of them. Each sees the tokens that those before it have left."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from exllamav3 import _arguments
from trelliq import ArgumentError, _checks, _core

if TYPE_CHECKING:
    from exllamav3.tokenizer import Tokenizer

EVERYTHING = 10**8
_MOST = 1e6  # The engine's limit for a temperature or a penalty.


def _number(name: str, value: object, low: float, high: float) -> float:
    if not low <= (number := _checks.number(name, value)) <= high:
        raise _checks.invalid(name, f"from {low:g} to {high:g}", value)
    return number


def _whole(name: str, value: object) -> int:
    """Sliders give whole numbers as floats."""
    if not (number := _checks.number(name, value)).is_integer():
        raise _checks.invalid(name, "a whole number", value)
    return int(min(max(number, -1), _checks.INT_MAX))


def _ids(name: str, ids: Iterable[object]) -> list[int]:
    plain = _checks.plain(ids)
    if not isinstance(plain, Iterable):
        raise _checks.invalid(name, "a collection of token ids", ids)
    return [_checks.integer(f"An id in {name}", token, -(2**63), 2**63) for token in plain]


class SS_Base:
    """A step. A subclass of your own can't run on the device, and is refused."""

    def _lower(self, vocab_size: int) -> list[_core.SamplingStep]:
        return []

    def _is_final(self) -> bool:
        return False


class SS_NoOp(SS_Base):
    pass


class SS_Sample(SS_Base):
    """Draws a token."""

    def _is_final(self) -> bool:
        return True


class SS_Argmax(SS_Base):
    """Takes the best token."""

    def _lower(self, vocab_size: int) -> list[_core.SamplingStep]:
        return [_core.Temperature(0)]

    def _is_final(self) -> bool:
        return True


class SS_AdaptiveP(SS_Base):
    """Draws a token about `target` likely, steering by the job's earlier choices. A target of 1 is off."""

    def __init__(self, target: float = 1.0, decay: float = 0.0) -> None:
        self.target = _number("target", target, 0, 1)
        self.decay = _number("decay", decay, 0, 1)

    def _is_final(self) -> bool:
        return self.target < 1


class SS_Temperature(SS_Base):
    """Divides the logits. 0 takes the best token."""

    def __init__(self, temperature: float) -> None:
        self.temperature = _number("temperature", temperature, 0, _MOST)

    def _lower(self, vocab_size: int) -> list[_core.SamplingStep]:
        return [_core.Temperature(self.temperature)]


class SS_TopK(SS_Base):
    """Keeps the k best tokens and their ties. Below 1 is off."""

    def __init__(self, top_k: int) -> None:
        self.top_k = _whole("top_k", top_k)

    def _lower(self, vocab_size: int) -> list[_core.SamplingStep]:
        return [_core.TopK(max(self.top_k, 0))]


class SS_TopP(SS_Base):
    """Keeps the best token, and the next as long as they hold no more than `top_p` in all."""

    def __init__(self, top_p: float) -> None:
        self.top_p = _number("top_p", top_p, 0, 1)

    def _lower(self, vocab_size: int) -> list[_core.SamplingStep]:
        return [_core.TopP(self.top_p, keep_crossing=False)]


class SS_MinP(SS_Base):
    """Drops tokens less likely than this share of the best one."""

    def __init__(self, min_p: float) -> None:
        self.min_p = _number("min_p", min_p, 0, 1)

    def _lower(self, vocab_size: int) -> list[_core.SamplingStep]:
        return [_core.MinP(self.min_p)]


class _Penalty(SS_Base):
    def __init__(self, sustain_range: int, decay_range: int) -> None:
        self.sustain_range = _whole("sustain_range", sustain_range)
        self.decay_range = _whole("decay_range", decay_range)
        if self.decay_range < 0:
            raise _checks.invalid("decay_range", "0 or more", decay_range)

    def _window(self) -> tuple[int | None, int]:
        """A token's weight is 0 from the distance sustain + decay on, so without decay the range is one short."""
        if self.sustain_range < 0:
            return None, 0
        return (self.sustain_range, self.decay_range) if self.decay_range else (max(self.sustain_range - 1, 0), 0)


class SS_RepP(_Penalty):
    """Divides a seen token's logit, or multiplies a negative one. A negative `sustain_range` means everything."""

    def __init__(self, rep_p: float = 1.0, sustain_range: int = EVERYTHING, decay_range: int = 0) -> None:
        super().__init__(sustain_range, decay_range)
        self.rep_p = _number("rep_p", rep_p, 1 / _MOST, _MOST)

    def _lower(self, vocab_size: int) -> list[_core.SamplingStep]:
        return [_core.RepetitionPenalty(self.rep_p, *self._window())]


class SS_PresFreqP(_Penalty):
    """Subtracts `pres_p` from a seen token's logit once, and `freq_p` for each time."""

    def __init__(
        self, pres_p: float = 0.0, freq_p: float = 0.0, sustain_range: int = EVERYTHING, decay_range: int = 0
    ) -> None:
        super().__init__(sustain_range, decay_range)
        self.pres_p = _number("pres_p", pres_p, -_MOST, _MOST)
        self.freq_p = _number("freq_p", freq_p, -_MOST, _MOST)

    def _lower(self, vocab_size: int) -> list[_core.SamplingStep]:
        return [_core.CountPenalty(self.pres_p, self.freq_p, *self._window())]


class SS_LogitBias(SS_Base):
    """Adds to logits. NaN, plus infinity and unknown ids are skipped."""

    def __init__(self, logit_bias: Mapping[int, float] | Mapping[str, float]) -> None:
        try:
            self.logit_bias = {int(token): float(bias) for token, bias in logit_bias.items()}
        except (AttributeError, TypeError, ValueError, OverflowError):
            raise _checks.invalid("logit_bias", "a dict from token ids to numbers", logit_bias) from None

    def _lower(self, vocab_size: int) -> list[_core.SamplingStep]:
        biases = [
            _core.TokenBias(token, min(bias, 3e38))
            for token, bias in self.logit_bias.items()
            if 0 <= token < vocab_size and bias < math.inf
        ]
        return [_core.LogitBias(biases)]


class SS_BanTokens(SS_Base):
    def __init__(self, token_ids: Iterable[int]) -> None:
        self.token_ids = _ids("token_ids", token_ids)

    def _lower(self, vocab_size: int) -> list[_core.SamplingStep]:
        return SS_LogitBias(dict.fromkeys(self.token_ids, -math.inf))._lower(vocab_size)


class SS_XTC(SS_Base):
    """With that probability, drops the tokens at least `threshold` likely, but for the least likely of them.

    Protected tokens take no part: those listed, and the tokenizer's added tokens and those with a newline.
    """

    def __init__(
        self,
        probability: float,
        threshold: float,
        protected_token_ids: Iterable[int] | None = None,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        self.probability = _number("probability", probability, 0, 1)
        self.threshold = _number("threshold", threshold, 0, 1)
        listed = [] if protected_token_ids is None else _ids("protected_token_ids", protected_token_ids)
        self.protected_token_ids = listed + (tokenizer._xtc_protected if tokenizer and self.probability else [])

    def _lower(self, vocab_size: int) -> list[_core.SamplingStep]:
        spared = [token for token in self.protected_token_ids if 0 <= token < vocab_size]
        return [_core.Xtc(self.probability, self.threshold, spared)]


class Sampler:
    """The base class. It holds no state, so jobs can share one."""


class CustomSampler(Sampler):
    """Runs the steps in order. If the last isn't one that chooses a token, a token is drawn."""

    def __init__(self, steps: Iterable[SS_Base]) -> None:
        self.steps = list(steps)
        for index, step in enumerate(self.steps):
            if type(step).__module__ != __name__ or not isinstance(step, SS_Base):
                raise _arguments.unsupported(
                    f"the sampler step {type(step).__name__}",
                    "only its own steps run on the device. For masks and biases of your own, use a Filter",
                )
            if step._is_final() and index < len(self.steps) - 1:
                raise ArgumentError(f"{type(step).__name__} chooses the token, so it must be the last step.")
