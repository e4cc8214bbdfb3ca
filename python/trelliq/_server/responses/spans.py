"""Which of a reply's tokens its texts came from."""

import bisect
import itertools
from collections.abc import Sequence

from trelliq._tokenizer import Tokenizer


class Spans:
    def __init__(self, tokenizer: Tokenizer, token_ids: Sequence[int]) -> None:
        spellings = {token: tokenizer._token_bytes(token) for token in set(token_ids)}
        shares = [spellings[token] for token in token_ids]
        self._data = b"".join(shares)
        self._ends = list(itertools.accumulate(map(len, shares)))
        self._position = 0

    def next_of(self, text: str) -> slice:
        """The tokens that overlap it. Texts must be asked for in the order of the reply."""
        data = text.encode()
        start = self._data.find(data, self._position)
        if start < 0:  # It lacks a special token, or has a broken character mended. Its length is about right.
            start = self._position
        self._position = start + len(data)
        last = min(bisect.bisect_left(self._ends, self._position), len(self._ends) - 1)
        return slice(min(bisect.bisect_right(self._ends, start), last + 1), last + 1)
