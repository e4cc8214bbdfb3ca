"""Logits for a sequence that changes from call to call."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from trelliq import _checks, _core
from trelliq._media import Prompt, encoded
from trelliq._media.encoder import Encoder

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Cursor:
    """Made by `LLM.cursor`. Each call takes a whole sequence, and computes only what follows its cached prefix."""

    def __init__(self, engine: _core.Engine, encoder: Encoder, *, owner: object) -> None:
        self._engine = engine
        self._encoder = encoder
        self._cursor = engine.cursor()
        self._owner = owner  # Dropping the model would close it under the cursor.
        self._lock = threading.Lock()

    def logits(self, ids: _checks.TokenIds | Prompt, *, media: Sequence[object] | None = None) -> NDArray[np.float32]:
        """The logits after the last token, of shape [vocab_size]."""
        return self._compute(ids, media, all_new=False).reshape(-1)

    def new_logits(
        self, ids: _checks.TokenIds | Prompt, *, media: Sequence[object] | None = None
    ) -> NDArray[np.float32]:
        """A row for each token that follows the prefix shared with the previous call, and at least the last."""
        return self._compute(ids, media, all_new=True)

    @property
    def cached_tokens(self) -> int:
        """The tokens that the latest call didn't have to compute."""
        with self._lock:
            return self._cursor.cached_tokens

    def _compute(self, ids: _checks.TokenIds | Prompt, media: object, *, all_new: bool) -> NDArray[np.float32]:
        prompt = self._encoder.with_media("ids", ids, media)
        with self._lock:
            return self._engine.cursor_logits(self._cursor, prompt.token_ids, encoded(prompt.media), all_new)
