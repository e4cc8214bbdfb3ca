"""The keyword options of `chat`, `generate` and `stream`. This checks their types, and the engine their ranges."""

import difflib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import attrgetter
from typing import Any, TypedDict

from trelliq import _checks, _core
from trelliq._constraints import Constraint
from trelliq._errors import ArgumentError


class Options(TypedDict, total=False):
    """None means the same as leaving an option out."""

    max_tokens: int | None
    min_tokens: int | None
    stop: str | Sequence[str | int] | None
    ignore_eos: bool | None
    banned_strings: str | Sequence[str] | None
    token_healing: bool | None
    loop_window: int | None
    skip_special_tokens: bool | None

    seed: int | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    banned_tokens: Collection[int] | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    penalty_range: int | None
    penalty_decay: int | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    dry_range: int | None
    dry_breakers: Sequence[str] | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    xtc_probability: float | None
    xtc_threshold: float | None
    adaptive_target: float | None
    adaptive_decay: float | None
    sampler_order: Sequence[str] | None

    json_schema: Mapping[str, Any] | str | type | None
    regex: str | None
    grammar: str | None
    constraint: Constraint | None

    logprobs: bool | None
    top_logprobs: int | None
    prompt_logprobs: bool | None

    media: Sequence[object] | None
    local_files: bool | None


def _count(name: str, value: object) -> int:
    return _checks.integer(name, value, 0)


def _seed(name: str, value: object) -> int:
    return _checks.integer(name, value, 0, 2**64 - 1)


def _logprobs(name: str, value: object) -> bool:
    if type(value) is int:
        raise _checks.invalid(name, "True or False (top_logprobs takes a number)", value)
    return _checks.flag(name, value)


def _loop_rule(name: str, value: object) -> _core.LoopRule:
    if (window := _count(name, value)) == 1:
        raise _checks.invalid(name, "0, which is off, or at least 2", value)
    return _core.LoopRule(window, 2)


# Each plain option's check, and its field of a request.
_FIELDS: dict[str, tuple[Callable[[str, object], Any], str]] = {
    "max_tokens": (_count, "max_tokens"),
    "min_tokens": (_count, "min_tokens"),
    "ignore_eos": (_checks.flag, "ignore_eos"),
    "banned_strings": (_checks.texts, "banned_strings"),
    "token_healing": (_checks.flag, "token_healing"),
    "loop_window": (_loop_rule, "stop_on_loop"),
    "skip_special_tokens": (lambda name, value: not _checks.flag(name, value), "special_text"),
    "seed": (_seed, "seed"),
    "repetition_penalty": (_checks.number, "sampling.repetition_penalty"),
    "presence_penalty": (_checks.number, "sampling.presence_penalty"),
    "frequency_penalty": (_checks.number, "sampling.frequency_penalty"),
    "penalty_range": (_count, "sampling.penalty_range"),
    "penalty_decay": (_count, "sampling.penalty_decay"),
    "dry_multiplier": (_checks.number, "sampling.dry.multiplier"),
    "dry_base": (_checks.number, "sampling.dry.base"),
    "dry_allowed_length": (_count, "sampling.dry.allowed_length"),
    "dry_range": (_count, "sampling.dry.range"),
    "dry_breakers": (_checks.texts, "sampling.dry.breakers"),
    "temperature": (_checks.number, "sampling.temperature"),
    "top_k": (_count, "sampling.top_k"),
    "top_p": (_checks.number, "sampling.top_p"),
    "min_p": (_checks.number, "sampling.min_p"),
    "typical_p": (_checks.number, "sampling.typical_p"),
    "xtc_probability": (_checks.number, "sampling.xtc.probability"),
    "xtc_threshold": (_checks.number, "sampling.xtc.threshold"),
    "adaptive_target": (_checks.number, "sampling.adaptive_p.target"),
    "adaptive_decay": (_checks.number, "sampling.adaptive_p.decay"),
    "sampler_order": (_checks.texts, "sampling.order"),
    "logprobs": (_logprobs, "logprobs"),
    "top_logprobs": (_count, "top_logprobs"),
    "prompt_logprobs": (_logprobs, "prompt_logprobs"),
}


def given_options(options: Mapping[str, Any]) -> dict[str, Any]:
    known = list(Options.__annotations__)
    for name in options.keys() - known:
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
        advice = (
            f"Did you mean {close[0]!r}?"
            if close
            else f"The options are {', '.join(known)}; a chat template's variables go in template_vars."
        )
        raise ArgumentError(f"Unknown option {name!r}. {advice}")
    return {name: value for name, value in options.items() if value is not None}


def settings_for(given: Mapping[str, Any], vocab_size: int) -> _core.Request:
    """A request with all but its prompt and its constraint."""
    request = _core.Request()
    for name in given.keys() & _FIELDS.keys():
        check, path = _FIELDS[name]
        owner, _, field = path.rpartition(".")
        setattr(attrgetter(owner)(request) if owner else request, field, check(name, given[name]))
    request.stop_tokens, request.stop_strings = _stops(given.get("stop", []), vocab_size)
    request.sampling.logit_bias = _biases(given.get("logit_bias", {}), vocab_size)
    banned = given.get("banned_tokens", [])
    banned = list(banned) if isinstance(banned, set | frozenset) else banned
    request.sampling.banned_tokens = _checks.token_ids("banned_tokens", banned, vocab_size)
    return request


def _stops(stop: object, vocab_size: int) -> tuple[list[int], list[str]]:
    items = [stop] if isinstance(stop, str) else _checks.plain(stop)
    if not _checks.is_list(items):
        raise _checks.invalid("stop", "a string, or a list of strings and token ids", stop)
    tokens, strings = [], []
    for index, item in enumerate(items):
        if isinstance(item, str):
            strings.append(_checks.text(f"stop[{index}]", item))
        else:
            tokens.append(_checks.integer(f"stop[{index}], if it isn't a string,", item, 0, vocab_size - 1))
    return tokens, strings


def _biases(biases: object, vocab_size: int) -> list[_core.TokenBias]:
    if not isinstance(biases, Mapping):
        raise _checks.invalid("logit_bias", "a dict from token ids to numbers", biases)

    def token(key: object) -> int:
        # JSON's keys are strings.
        is_digits = isinstance(key, str) and key.isascii() and key.isdigit() and len(key) < 10
        return _checks.integer("A token id in logit_bias", int(str(key)) if is_digits else key, 0, vocab_size - 1)

    def amount(value: object) -> float:
        return -math.inf if _checks.plain(value) == -math.inf else _checks.number("A bias in logit_bias", value)

    return [_core.TokenBias(token(key), amount(value)) for key, value in biases.items()]
