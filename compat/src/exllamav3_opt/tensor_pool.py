"""The small buffers of a hand-written decoding loop."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from exllamav3 import _arrays
from exllamav3._arrays import Array
from exllamav3.cache.cache import PAGE_SIZE
from trelliq import _checks


class TensorPool:
    """Holds what it is told to. The engine sets its own buffers aside when it loads, and never reads these."""

    def __init__(self, device: Any, hidden_size: int, vocab_size: int, max_pages: int) -> None:
        self.device = device
        self.page_size = PAGE_SIZE
        self.max_pages = _checks.integer("max_pages", max_pages, 0)
        self.input_ids = self._placed([[0]], "int64")
        self.cache_seqlens = self._placed([0], "int32")
        self.block_table = self._placed([[0] * self.max_pages], "int32")

    def setup_pages(self, num_pages: int) -> None:
        """Numbers the table's first pages in order, and zeroes the rest."""
        pages = np.arange(self.max_pages)
        pages[_checks.integer("num_pages", num_pages, 0, self.max_pages) :] = 0
        self.block_table[0] = self._placed(pages, "int32")

    def get_block_table(self, num_pages: int) -> Array:
        return self.block_table[:, : _checks.integer("num_pages", num_pages, 0, self.max_pages)]

    def set_cache_seqlen(self, length: int) -> None:
        self.cache_seqlens[0] = length

    def set_input_id(self, token_id: int) -> None:
        self.input_ids[0, 0] = token_id

    def get_prefill_ids(self, ids: Array) -> Array:
        """The ids on the pool's device."""
        return self._placed(_arrays.to_numpy(ids), "int64")

    def _placed(self, values: ArrayLike, dtype: str) -> Array:
        array = _arrays.array(values, dtype)
        return array if isinstance(array, np.ndarray) else array.to(self.device)
