"""The keyword options of `chat`, `generate` and `stream`."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from trelliq import _checks, _core
from trelliq._errors import ArgumentError
from trelliq._info import ModelInfo


class Options(TypedDict, total=False):
    """None means the same as leaving an option out."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    stop: str | Sequence[str | int] | None
    ignore_eos: bool | None
    logprobs: bool | None


_UNSUPPORTED = ("logit_bias", "json_schema", "regex", "grammar")


def request_for(prompt: list[int], options: Mapping[str, Any], info: ModelInfo) -> _core.Request:
    for name, value in options.items():
        _check_known(name, value)
    given = {name: value for name, value in options.items() if value is not None}

    def checked(name: str, check: Callable[..., Any], *limits: int, **named_limits: int) -> Any:
        return check(name, given[name], *limits, **named_limits) if name in given else None

    stop_tokens, stop_strings = _stops(given.get("stop", []), info.vocab_size)
    return _core.Request(
        prompt=prompt,
        max_tokens=checked("max_tokens", _checks.integer, 0),
        sampling=_core.Sampling(
            temperature=checked("temperature", _checks.number),
            top_k=checked("top_k", _checks.integer, 0),
            top_p=checked("top_p", _checks.number, high=1),
            min_p=checked("min_p", _checks.number, high=1),
        ),
        seed=checked("seed", _checks.integer, 0, 2**64 - 1),
        stop_tokens=stop_tokens,
        stop_strings=stop_strings,
        ignore_eos=_checks.flag("ignore_eos", given.get("ignore_eos", False)),
        logprobs=_checks.flag("logprobs", given.get("logprobs", False)),
    )


def _check_known(name: str, value: object) -> None:
    known = list(Options.__annotations__)
    if name in _UNSUPPORTED:
        if value is not None:
            raise ArgumentError(f"This version of Trelliq doesn't support {name}. Leave it out.")
    elif name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        advice = (
            f"Did you mean {close[0]!r}?"
            if close
            else f"The options are {', '.join(known)}; a chat template's variables go in template_vars."
        )
        raise ArgumentError(f"Unknown option {name!r}. {advice}")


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
