"""A filter that follows a grammar."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from exllamav3 import _arguments, _arrays
from exllamav3.generator.filter.filter import Filter
from trelliq import ArgumentError
from trelliq._grammar import Grammars

if TYPE_CHECKING:
    from exllamav3.tokenizer import Tokenizer

_compilers: weakref.WeakKeyDictionary[Tokenizer, Grammars] = weakref.WeakKeyDictionary()


class LLGuidanceFilter(Filter):
    """Takes one of the four kinds of grammar, as Trelliq's structured output does, and raises ValueError for a bad one.

    Args:
        consume_prefix: Whether the grammar describes `prefix_str` and then the reply.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        trigger_token: int | None = None,
        prefix_str: str | None = None,
        eos_after_completed: bool = False,
        json_schema: Mapping[str, Any] | str | None = None,
        regex: str | None = None,
        lark_grammar: str | None = None,
        gbnf_grammar: str | None = None,
        *,
        consume_prefix: bool = False,
        **kwargs: object,
    ) -> None:
        super().__init__(tokenizer, trigger_token, prefix_str, eos_after_completed)
        _arguments.refuse_unknown("LLGuidanceFilter", kwargs)
        kinds = [("json_schema", json_schema), ("regex", regex), ("grammar", lark_grammar), ("grammar", gbnf_grammar)]
        given = [kind for kind in kinds if kind[1] is not None]
        if tokenizer not in _compilers:
            _compilers[tokenizer] = Grammars(tokenizer.config._info)
        grammar = _compilers[tokenizer].compile(dict(given), lambda: tokenizer._own) if len(given) == 1 else None
        if grammar is None:
            raise ArgumentError(
                "LLGuidanceFilter takes exactly one of json_schema, regex, lark_grammar and gbnf_grammar."
            )
        self._grammar = grammar
        prefix = prefix_str if consume_prefix and prefix_str else ""
        self._prefix = tokenizer._own.encode(prefix, add_special_tokens=False)
        self.reset()

    def reset(self) -> None:
        self._matcher = self._grammar.start()
        self._mask = self._grammar.advance(self._matcher, self._prefix)

    def accept_token(self, token: int) -> None:
        if self._mask is not None:
            self._mask = self._grammar.advance(self._matcher, [token])

    def is_completed(self) -> bool:
        return self._mask is None

    def get_next_logit_mask(self) -> _arrays.Array:
        mask = self._matcher.compute_bitmask() if self._mask is None else self._mask
        return _arrays.array(np.frombuffer(mask, np.int32)[None], "int32")
