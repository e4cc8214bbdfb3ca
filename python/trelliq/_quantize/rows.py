"""Documents as rows of tokens."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from trelliq import _checks
from trelliq._errors import ArgumentError, CheckpointError
from trelliq._quantize.documents import Document
from trelliq._tokenizer import Tokenizer

_Item = TypeVar("_Item")
# More than a token has in nearly any text, so that enough is tokenized and a huge file isn't.
_CHARACTERS_A_TOKEN = 16


def find_tokenizer(folder: Path) -> Tokenizer | None:
    return Tokenizer(folder) if (folder / "tokenizer.json").is_file() else None


def rows_of(documents: list[Document], model: Path, rows: int, row_tokens: int) -> list[list[int]]:
    """Up to `rows` * `row_tokens` tokens, from all through the documents. A long document gives several rows."""

    @functools.cache
    def tokenizer() -> Tokenizer:
        found = find_tokenizer(model)
        if found is None:
            raise CheckpointError(f"{model} has no tokenizer.json to read text with. Add it, or give token ids.")
        return found

    wanted = rows * row_tokens
    passage = 4 * row_tokens * _CHARACTERS_A_TOKEN
    pieces = [
        piece
        for document in documents
        for piece in (_cut(document, passage) if isinstance(document, str) else [document])
    ]
    found: list[list[int]] = []
    for piece in _evenly(pieces, [_characters(piece) for piece in pieces], wanted * _CHARACTERS_A_TOKEN):
        if isinstance(piece, str):
            start = _start_tokens(tokenizer())
            ids = tokenizer().encode(piece, add_special_tokens=False)
            found += [start + part for part in _cut(ids, max(row_tokens - len(start), 1))]
        elif isinstance(piece[0], int):
            found += _cut(_checks.token_ids("a row of the text", piece, _checks.INT_MAX), row_tokens)
        else:
            try:
                found += _cut(tokenizer().encode_chat(piece, add_generation_prompt=False), row_tokens)
            except ArgumentError as error:
                raise ArgumentError(f"In a conversation of the text: {error}") from None
    return _evenly(found, [len(row) for row in found], wanted)


def _start_tokens(tokenizer: Tokenizer) -> list[int]:
    """What a text begins with, such as a BOS."""
    whole = tokenizer.encode("a")
    return whole[: whole.index(tokenizer.encode("a", add_special_tokens=False)[0])]


def _characters(document: Document) -> int:
    """As many as it is worth."""
    if isinstance(document, str):
        return len(document)
    return len(document) * _CHARACTERS_A_TOKEN if isinstance(document[0], int) else len(str(document))


_Whole = TypeVar("_Whole", str, list[int])


def _cut(whole: _Whole, size: int) -> list[_Whole]:
    return [whole[start : start + size] for start in range(0, len(whole), size)]


def _evenly(items: Sequence[_Item], sizes: list[int], most: int) -> list[_Item]:
    """Items from all through the list, whose sizes add up to about `most`."""
    total = sum(sizes)
    chosen: list[_Item] = []
    passed = taken = 0
    for item, size in zip(items, sizes, strict=True):
        if taken * total <= passed * most and taken < most:
            chosen.append(item)
            taken += size
        passed += size
    return chosen
