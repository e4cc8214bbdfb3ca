"""guidance's source of logits, on a cursor."""

import collections
import threading
from typing import Any

import numpy as np
from guidance.chat import ChatTemplate
from guidance.models._engine import Engine, LogitsOutput, Tokenizer
from numpy.typing import NDArray

from trelliq._llm import LLM

_REMEMBERED_BRANCHES = 64


class CursorEngine(Engine):
    def __init__(self, llm: LLM, chat_template: type[ChatTemplate] | None, **switches: Any) -> None:
        tokenizer = llm.tokenizer
        tokens = llm._planner.grammars.tokens_of(tokenizer)
        bos = tokenizer.encode(tokenizer._named_tokens.get("bos_token", ""), add_special_tokens=False)
        # Many tokenizers name a BOS that their model was never given.
        adds_bos = len(bos) == 1 and tokenizer.encode("a")[:1] == bos
        super().__init__(Tokenizer(tokens, chat_template, bos[0] if adds_bos else None), **switches)  # type: ignore[arg-type]
        self._stand_in = bos if len(bos) == 1 else [tokens.eos_token]
        self._width = tokens.vocab_size
        self._real_tokens = min(llm.info.vocab_size, max(tokenizer._backend.get_vocab().values()) + 1)
        self._cursor = llm.cursor()
        self._lock = threading.Lock()
        self._latest: list[int] = []
        self._latest_row = np.empty((0, llm.info.vocab_size), np.float32)
        self._branches: collections.deque[list[int]] = collections.deque(maxlen=_REMEMBERED_BRANCHES)

    def get_logits(self, token_ids: list[int], include_all_uncached_tokens: bool = False) -> LogitsOutput:
        # A copy, as guidance goes on changing its list. With no prompt at all, the model starts a document.
        ids = [int(token) for token in token_ids] or self._stand_in
        with self._lock:
            if ids == self._latest:
                rows, cached = self._latest_row, len(ids)
            else:
                if include_all_uncached_tokens:
                    rows, cached = self._unseen_rows(ids)
                else:
                    rows, cached = self._cursor.logits(ids)[None], self._cursor.cached_tokens
                self._latest, self._latest_row = ids, rows[-1:].copy()
        # Rows that only pad the model's vocabulary are no tokens, and a tokenizer can have tokens with no row.
        logits = np.full((len(rows), self._width), -np.inf, np.float32)
        logits[:, : self._real_tokens] = rows[:, : self._real_tokens]
        return {"logits": logits, "n_tokens": len(ids), "n_cached": cached}

    def _unseen_rows(self, ids: list[int]) -> tuple[NDArray[np.float32], int]:
        """The logits around the tokens that no fork has had yet, and how many tokens weren't computed."""
        shared = _shared_length(ids, self._latest)
        if shared == len(self._latest):
            return np.concatenate([self._latest_row, self._cursor.new_logits(ids)]), self._cursor.cached_tokens
        self._branches.append(self._latest)
        seen = max(_shared_length(ids, branch) for branch in self._branches)
        if seen == shared:
            return self._cursor.new_logits(ids), self._cursor.cached_tokens
        # A cursor knows only its previous call, and would give, and so compute, an earlier fork's rows again.
        rows, cached = self._cursor.logits(ids[:seen])[None], self._cursor.cached_tokens
        if seen < len(ids):
            rows = np.concatenate([rows, self._cursor.new_logits(ids)])
        return rows, cached


def _shared_length(first: list[int], second: list[int]) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return int(np.argmax(np.not_equal(first[:length], second[:length])))
