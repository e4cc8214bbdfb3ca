"""Encoded images, and the token ids that stand for them.

The ids only find an image among a job's `embeddings`. The engine knows images by their content, so ids that repeat
after the allocator is reset can't bring another image's pages out of the prefix cache.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

from exllamav3 import _arrays
from trelliq import ArgumentError, Media, _checks, _core

if TYPE_CHECKING:
    from exllamav3.tokenizer.tokenizer import Tokenizer

FIRST_MM_EMBEDDING_INDEX = 1_000_000_000
_MOST_REMEMBERED = 65536


class MMTokenAllocator:
    """Hands out ranges of ids. Setting `next_token_index` starts afresh from there."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._next = FIRST_MM_EMBEDDING_INDEX
        self._known: dict[Hashable, int] = {}  # The first id of each content, the latest used last.

    @property
    def next_token_index(self) -> int:
        return self._next

    @next_token_index.setter
    def next_token_index(self, index: int) -> None:
        with self._lock:
            self._next = _checks.integer("next_token_index", index, FIRST_MM_EMBEDDING_INDEX, 2**62)
            self._known.clear()

    def allocate(self, num_tokens: int) -> int:
        """The first of that many new ids."""
        with self._lock:
            self._next += num_tokens
            return self._next - num_tokens

    def _allocate_for(self, content: Hashable, num_tokens: int) -> int:
        with self._lock:
            first = self._known[content] = self._known.pop(content, 0) or self.allocate(num_tokens)
            if len(self._known) > _MOST_REMEMBERED:
                del self._known[next(iter(self._known))]
            return first


global_allocator = MMTokenAllocator()


class MMEmbedding:
    """An image as `Model.get_image_embeddings` has encoded it. `Tokenizer.encode` puts it where its alias is."""

    def __init__(self, media: Media, tokenizer: Tokenizer, text_alias: str | None, metadata: dict[str, Any]) -> None:
        if not isinstance(media, Media):
            raise ArgumentError("Trelliq can't make an MMEmbedding from embeddings. Use Model.get_image_embeddings.")
        self._media = media
        self._content = tuple(media._encoded.id)
        self.mm_length = media.tokens
        self.first_index = global_allocator._allocate_for(self._content, self.mm_length)
        self.last_index = self.first_index + self.mm_length
        self.text_alias = (
            f"<$EMB_{self.first_index}$>" if text_alias is None else _checks.text("text_alias", text_alias)
        )
        if not self.text_alias:
            raise _checks.invalid("text_alias", "some text", text_alias)
        self.metadata = metadata

        self._margin, tokens = tokenizer._picture_tokens(media)
        own = iter(range(self.first_index, self.last_index))
        self.token_list = [next(own) if token == media.placeholder else token for token in tokens]
        self.full_length = len(self.token_list)

    @property
    def embeddings(self) -> _arrays.Array:
        """A copy, of shape [mm_length, hidden_size]."""
        return _arrays.array(self._media.embeddings[:, 0], "float32")

    def __repr__(self) -> str:
        return f"<MMEmbedding {self.text_alias} of {self.mm_length} tokens>"


def checked_embeddings(embeddings: object) -> list[MMEmbedding]:
    if embeddings is None:
        return []
    items: list[Any] = list(embeddings) if isinstance(embeddings, Iterable) else [embeddings]
    if not all(isinstance(item, MMEmbedding) for item in items):
        raise _checks.invalid("embeddings", "a list of what get_image_embeddings returns", embeddings)
    return items


def engine_prompt(ids: list[int], embeddings: object, vocab_size: int) -> tuple[list[int], list[_core.Media]]:
    """The engine's form of a prompt: ids with placeholders, and the media that fill them. Unused ones are left out."""
    given = checked_embeddings(embeddings)
    if max(ids, default=0) < FIRST_MM_EMBEDDING_INDEX:
        return _checks.token_ids("input_ids", ids, vocab_size), []

    tokens: list[int] = []
    media: list[_core.Media] = []
    owner, expected, is_cut = None, 0, False
    for index, token in enumerate(ids):
        if token < FIRST_MM_EMBEDDING_INDEX:
            tokens.append(token)
            continue
        if owner is None:
            is_first = expected == 0
            owner, expected = _owner_of(token, index, given), token
            if is_cut := token != owner.first_index:
                if not is_first:
                    raise _broken(owner)
                # Callers shorten a long conversation by slicing its ids, and the engine takes only whole images.
                warnings.warn(f"input_ids begin inside {owner.text_alias}, so that image is left out.", stacklevel=2)
            else:
                media.append(owner._media._encoded)
        if token != expected:
            raise _broken(owner)
        if not is_cut:
            tokens.append(owner._media.placeholder)
        expected += 1
        if expected == owner.last_index:
            owner = None
    if owner is not None:
        raise _broken(owner)
    return _checks.token_ids("input_ids", tokens, vocab_size), media


def _owner_of(token: int, index: int, embeddings: list[MMEmbedding]) -> MMEmbedding:
    owners = [item for item in embeddings if item.first_index <= token < item.last_index]
    if not owners:
        raise ArgumentError(
            f"Token {index} of input_ids, {token}, stands for an image that isn't in embeddings. Pass the same "
            "embeddings as to Tokenizer.encode."
        )
    if len({(item._content, item.first_index) for item in owners}) > 1:
        raise ArgumentError(
            f"Two of the embeddings have the id {token}, as the allocator was reset between them. Encode the older "
            "image again."
        )
    return owners[0]


def _broken(embedding: MMEmbedding) -> ArgumentError:
    return ArgumentError(f"input_ids hold only a part of {embedding.text_alias}. Keep all of an image's ids, in order.")
