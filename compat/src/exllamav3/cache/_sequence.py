"""The sequence that `Model.forward` keeps in a cache."""

import numpy as np
from numpy.typing import NDArray

from trelliq import _checks, _core


class HeldSequence:
    """The caller gives only what follows `past_len`, and a cursor wants all the tokens. Jobs don't disturb it."""

    def __init__(self, engine: _core.Engine) -> None:
        self._engine = engine
        self._cursor = engine.cursor()
        self._tokens: list[int] = []

    def replace_from(self, past_len: object, tokens: list[int]) -> NDArray[np.float32]:
        """The logits after each of the new tokens."""
        past = self._tokens[: _checks.integer("past_len", past_len, 0, len(self._tokens))]
        # A cursor gives no rows for tokens that its previous call had too.
        if not past:
            self._cursor = self._engine.cursor()
        elif len(past) < len(self._tokens):
            self._engine.cursor_logits(self._cursor, past, [], False)
        self._tokens = past
        logits = self._engine.cursor_logits(self._cursor, past + tokens, [], True)
        self._tokens = past + tokens
        return logits
