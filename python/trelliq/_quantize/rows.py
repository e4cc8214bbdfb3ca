"""Documents as rows of tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from trelliq import _checks
from trelliq._errors import ArgumentError, CheckpointError
from trelliq._quantize.records import Document
from trelliq._tokenizer import Tokenizer

_Item = TypeVar("_Item")
# More than a token has in nearly any text, so that enough is tokenized and a huge file isn't.
_CHARACTERS_A_TOKEN = 16


def find_tokenizer(folder: Path) -> Tokenizer | None:
    return Tokenizer(folder) if (folder / "tokenizer.json").is_file() else None


def rows_of(documents: list[Document], model: Path, rows: int, row_tokens: int) -> list[list[int]]:
    """Up to `rows` * `row_tokens` tokens, from all through the documents. A long document gives several rows."""

    tokenizer = find_tokenizer(model)
    start = _start_tokens(tokenizer) if tokenizer else []

    def encode(piece: Document) -> list[int]:
        if not isinstance(piece, str) and isinstance(piece[0], int):
            return _checks.token_ids("a row of the text", piece, _checks.INT_MAX)
        if tokenizer is None:
            raise CheckpointError(f"{model} has no tokenizer.json to read text with. Add it, or give token ids.")
        if isinstance(piece, str):
            ids = tokenizer.encode(piece, add_special_tokens=False)
            return ids if ids[: len(start)] == start else start + ids
        try:
            return tokenizer.encode_chat(piece, add_generation_prompt=False)
        except ArgumentError as error:
            raise ArgumentError(f"In a conversation of the text: {error}") from None

    wanted = rows * row_tokens
    passage = 4 * row_tokens * _CHARACTERS_A_TOKEN
    pieces = [
        piece
        for document in documents
        for piece in (_cut(document, passage) if isinstance(document, str) else [document])
    ]
    # The others stay whole, and a long one must not use up the sample.
    sizes = [min(_characters(piece), passage) for piece in pieces]
    sample = _evenly(pieces, sizes, wanted * _CHARACTERS_A_TOKEN)
    found = [row for piece in sample for row in _as_rows(encode(piece), start, row_tokens)]
    return _evenly(found, [len(row) for row in found], wanted)


def _as_rows(ids: list[int], start: list[int], row_tokens: int) -> list[list[int]]:
    """If the ids begin with `start`, so does each row: some models fail without their BOS."""
    if ids[: len(start)] != start or len(start) >= row_tokens:
        start = []
    return [start + part for part in _cut(ids[len(start) :], row_tokens - len(start))]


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
