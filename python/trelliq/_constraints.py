"""What limits a request's next token: a grammar, the caller's own function, or both."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol, TypeAlias, TypeVar

from trelliq import _checks

Constraint: TypeAlias = Callable[[list[int]], Mapping[int, float] | Collection[int] | _checks.Array | None]
_State = TypeVar("_State")


class Guide(Protocol[_State]):
    """A grammar, or anything else that any number of replies may follow, each with a state of its own."""

    def start(self) -> _State: ...

    def advance(self, state: _State, tokens: list[int], /) -> bytes | None:
        """The mask for the token after these, which is empty if any will do, or None if the reply is complete."""

    def is_completed_by(self, state: _State, token: int, /) -> bool: ...


class Restrictor:
    """One request's side of bindings/constraint.hpp. The engine's workers call it, one at a time."""

    def __init__(self, grammar: Guide[Any] | None, constraint: Constraint | None, vocab_size: int) -> None:
        self._grammar = grammar
        self._matcher: Any = None  # Made when the request starts, so that a long queue stays small.
        self._constraint = constraint
        self._vocab_size = vocab_size
        self._reply: list[int] = []
        self.failure: BaseException | None = None

    def __call__(self, kept: int, added: list[int]) -> tuple[bytes, bytes, bool] | None:
        try:
            return self._restrict(kept, added)
        except BaseException as error:
            self.failure = error
            return None

    def is_completed_by(self, token: int) -> bool:
        """Whether the grammar ends with a reply's last token, which the engine never asks about."""
        if self._grammar is None or self._matcher is None:
            return False
        return self._grammar.is_completed_by(self._matcher, token)

    def _restrict(self, kept: int, added: list[int]) -> tuple[bytes, bytes, bool]:
        rewound = kept < len(self._reply)
        self._reply[kept:] = added
        mask: bytes | None = b""
        if self._grammar is not None:
            # Not every grammar can be rolled back, and rewinds are rare.
            if self._matcher is None or rewound:
                self._matcher, added = self._grammar.start(), self._reply
            mask = self._grammar.advance(self._matcher, added)
        if mask is None:
            return b"", b"", True
        if self._constraint is None or (answer := self._constraint(self._reply.copy())) is None:
            return mask, b"", False
        return *_combine(mask, answer, self._vocab_size), False


def _combine(mask: bytes, answer: Any, vocab_size: int) -> tuple[bytes, bytes]:
    """A grammar's mask, which may be empty, and a caller's answer, as the bytes of a mask and of biases."""
    import numpy as np

    name = "The constraint's result"
    allowed = np.ones(vocab_size, bool)
    biases = np.zeros(vocab_size, np.float32)
    expected = f"None, token ids, a dict from token ids to biases, or an array of {vocab_size} booleans or floats"
    try:
        values = answer.values() if isinstance(answer, Mapping) else answer
        values = np.asarray(values if hasattr(values, "__array__") else list(values))
    except (TypeError, ValueError):
        raise _checks.invalid(name, expected, answer) from None
    kind = values.dtype.kind
    if isinstance(answer, Mapping) and kind in "iuf" and values.ndim == 1:
        biases[_checks.token_ids(name, list(answer), vocab_size)] = values
    elif values.shape == (vocab_size,) and kind in "bf":
        (allowed if kind == "b" else biases)[:] = values
    elif values.ndim == 1 and (kind in "iu" or values.size == 0) and not isinstance(answer, bytes):
        if values.size > 0 and not 0 <= values.min() <= values.max() < vocab_size:
            raise _checks.invalid(name, f"token ids from 0 to {vocab_size - 1}", answer)
        if values.size == vocab_size and values.max() <= 1:
            raise _checks.invalid(name, "booleans, if it is a mask: integers are token ids", answer)
        allowed[:] = False
        allowed[values.astype(np.intp)] = True
    else:
        raise _checks.invalid(name, expected, answer)

    allowed &= biases != -np.inf
    if mask:
        allowed &= np.unpackbits(np.frombuffer(mask, np.uint8), count=vocab_size, bitorder="little").view(bool)
    bits = np.packbits(allowed, bitorder="little").tobytes()
    [biased] = np.nonzero(allowed & (biases != 0))
    pairs = np.empty(len(biased), [("token", np.int32), ("bias", np.float32)])
    pairs["token"], pairs["bias"] = biased, biases[biased]
    return bits + bytes(-len(bits) % 4), pairs.tobytes()
