"""Keeps control tokens that are typed inside a message as ordinary text.

A tokenizer looks for control tokens first, and normalizes what lies between them afterwards. So a mark put inside each
typed one stops it from matching, and a normalizer that deletes the mark lets its text be split as any other would be,
in its place among its neighbours.
"""

import functools
import re
from collections.abc import Collection
from typing import Any

import tokenizers
from tokenizers import normalizers

from trelliq._vocabulary import ids_of

_MARK = "\ufdd0"  # One of the code points that Unicode sets aside for a program's internal use.


class ControlTokenGuard:
    def __init__(self, backend: tokenizers.Tokenizer, reserved: Collection[str]) -> None:
        """Added tokens that are `reserved` count as control tokens."""
        self._backend = backend
        added = backend.get_added_tokens_decoder().values()
        self._controls = [token for token in added if token.special or token.content in reserved]
        # One character has no inside to mark.
        self._texts = [token.content for token in self._controls if len(token.content) > 1]

    def mark(self, data: Any) -> Any:
        """JSON data with a mark inside each control token."""
        if isinstance(data, str):
            for text in self._texts if self._any_text.search(data) else ():
                while text in data:  # Occurrences can overlap.
                    data = data.replace(text, text[0] + _MARK + text[1:])
            return data
        if isinstance(data, list):
            return [self.mark(item) for item in data]
        if isinstance(data, dict):
            return {self.mark(key): self.mark(item) for key, item in data.items()}
        return data

    def separate(self, parts: list[dict[str, str]]) -> None:
        """Puts marks between a message's marked text parts, if a template would join them into a control token."""
        texts = [part for part in parts if "text" in part]
        joined = "".join(part["text"].strip() for part in texts)
        if any(text in joined for text in self._texts):
            for part in texts:
                part["text"] += _MARK

    def has_marked(self, text: str) -> bool:
        return _MARK in text

    @functools.cached_property
    def _any_text(self) -> re.Pattern[str]:
        """A model may have thousands of control tokens, and a list of tools as many strings."""
        return re.compile("|".join(map(re.escape, self._texts)))

    def encode(self, marked: str) -> list[int]:
        return ids_of(self._unmarking, marked, add_special_tokens=False)

    @functools.cached_property
    def _unmarking(self) -> tokenizers.Tokenizer:
        """A second tokenizer, made when first needed, so that all other text meets the model's own unchanged."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        rest = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Replace(_MARK, ""), *rest])
        # A token that is matched after normalizing would be found once the mark is gone.
        backend.add_special_tokens(
            [
                tokenizers.AddedToken(
                    token.content,
                    single_word=token.single_word,
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=False,
                    special=True,
                )
                for token in self._controls
                if token.normalized
            ]
        )
        return backend
