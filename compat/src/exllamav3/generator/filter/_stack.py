"""A job's filters as one constraint of the engine's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from exllamav3 import _arrays
from trelliq import _checks

if TYPE_CHECKING:
    from exllamav3.generator.filter import Filter

_BIAS = np.dtype([("token", np.int32), ("bias", np.float32)])
_LARGEST_BIAS = 65504  # Where a larger one has overflowed fp16.
_FEW_BANS = 256  # These are cheaper to send as biases than as a bit for every token.


class _Mask:
    """One filter's latest mask, as the bytes of the engine's bits and biases. No bits means that all are allowed."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._source = bytearray()
        self._type: np.dtype[Any] | None = None
        self.bits = b""
        self.biases = b""

    def update(self, mask: object) -> None:
        values = np.ascontiguousarray(_arrays.to_numpy(mask))
        if (
            values.size == 0
            or values.size != values.shape[-1]
            or not (values.dtype.kind in "fb" or values.dtype == np.int32)
        ):
            raise _checks.invalid("A filter's mask", "floats of shape [1, vocab_size], or int32 bits", mask)
        if values.dtype == np.int32:
            self.bits, self.biases, self._type = values.tobytes(), b"", None
        # A bias filter gives the same mask for every token, and comparing takes a small part of the time of searching.
        elif self._type is None or values.dtype != self._type or self._source != values.data:
            self._source, self._type = bytearray(values.data), values.dtype
            self._split(values.reshape(-1)[: self._vocab_size])

    def _split(self, values: NDArray[Any]) -> None:
        dense = np.where(values, 0, -np.inf) if values.dtype.kind == "b" else values.astype(np.float32)
        allowed = dense != -np.inf
        biased = dense != 0
        self.bits = b""
        if len(dense) < self._vocab_size or np.count_nonzero(~allowed) > _FEW_BANS:
            bits = np.packbits(allowed, bitorder="little").tobytes()
            self.bits = bits + bytes(-len(bits) % 4)
            biased &= allowed
        tokens = np.flatnonzero(biased)
        pairs = np.empty(len(tokens), _BIAS)
        pairs["token"], pairs["bias"] = tokens, np.minimum(dense[tokens], _LARGEST_BIAS)
        self.biases = pairs.tobytes()


class FilterStack:
    """The function that python/bindings/constraint.hpp describes. The engine's workers call it, one at a time."""

    def __init__(self, filters: Sequence[Filter], vocab_size: int) -> None:
        self._filters = [(each, _Mask(vocab_size)) for each in filters]
        self._reply: list[int] | None = None
        self.suspended = False
        self.failure: BaseException | None = None

    def __call__(self, kept: int, added: list[int]) -> tuple[bytes, bytes, bool] | None:
        try:
            return (b"", b"", False) if self.suspended else self._restrict(kept, added)
        except BaseException as error:
            self.failure = error
            return None

    def _restrict(self, kept: int, added: list[int]) -> tuple[bytes, bytes, bool]:
        if self._reply is None or kept < len(self._reply):
            added, self._reply = (self._reply or [])[:kept] + added, []
            for each, _ in self._filters:
                each.is_active = each.trigger_token is None
                each.reset()
        self._reply += added
        for token in added:
            if self._feed(token):
                return b"", b"", True

        bits = biases = b""
        for each, mask in self._filters:
            if each.is_active:
                mask.update(each.get_next_logit_mask())
                bits = _both(bits, mask.bits) if bits and mask.bits else bits or mask.bits
                biases += mask.biases  # The engine sums a token's.
        return bits, biases, False

    def _feed(self, token: int) -> bool:
        """Returns whether the token ends the job."""
        ends = False
        for each, _ in self._filters:
            if each.is_active:
                each.accept_token(token)
                if each.is_completed():
                    each.is_active = False
                    ends = ends or each.eos_after_completed
            elif token == each.trigger_token:
                each.is_active = True
                each.reset()
        return ends


def _both(first: bytes, second: bytes) -> bytes:
    words = min(len(first), len(second)) // 4
    return (np.frombuffer(first, np.uint32, words) & np.frombuffer(second, np.uint32, words)).tobytes()
