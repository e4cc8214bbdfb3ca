"""A prompt that is worth keeping."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from exllamav3 import Cache, MMEmbedding, _arguments, _arrays
from exllamav3.tokenizer.mm_embedding import engine_prompt
from trelliq import _checks, _core


class PrefixCache:
    """Remembers one prompt, and can have any cache hold it.

    It copies no keys or values. The engine keeps those of all recent prompts, with or without this object.
    """

    def __init__(self) -> None:
        self._cached_ids: _arrays.Array | None = None
        self._embeddings: list[MMEmbedding] = []

    @property
    def is_captured(self) -> bool:
        return self._cached_ids is not None

    def capture(
        self,
        input_ids: _arrays.Array,
        cache: Cache,
        kv_position: int,
        recurrent_states: Mapping[int, object] | None = None,
        *,
        embeddings: Sequence[MMEmbedding] | None = None,
    ) -> None:
        """Remembers the first `kv_position` ids, and computes those that `cache` lacks. Images need `embeddings`."""
        _refuse_states(recurrent_states)
        ids = _arrays.id_list("input_ids", input_ids)
        ids = ids[: _checks.integer("kv_position", kv_position, 1, len(ids))]
        _compute(ids, embeddings, cache)
        self._remember(ids, embeddings)

    def restore_to_cache(self, cache: Cache) -> None:
        """Makes `cache` hold the prompt, recurrent state included. What it has lost is computed again."""
        if self._cached_ids is not None:
            _compute(_arrays.id_list("input_ids", self._cached_ids), self._embeddings, cache)

    def restore_recurrent_states(self, recurrent_states: Mapping[int, object] | None) -> None:
        """There is nothing left to do after `restore_to_cache`."""
        if self.is_captured:
            _refuse_states(recurrent_states)

    def invalidate(self) -> None:
        """Forgets the prompt. The engine's own prefixes can't go stale; `Cache.clear()` drops them."""
        self._cached_ids, self._embeddings = None, []

    def get_cached_length(self, input_ids: _arrays.Array) -> int:
        """The shorter length if these ids and the prompt are one a prefix of the other, and otherwise 0."""
        if self._cached_ids is None:
            return 0
        own, given = _arrays.id_list("input_ids", self._cached_ids), _arrays.id_list("input_ids", input_ids)
        length = min(len(own), len(given))
        return length if own[:length] == given[:length] else 0

    def _remember(self, ids: list[int], embeddings: Sequence[MMEmbedding] | None) -> None:
        self._cached_ids, self._embeddings = _arrays.ids_array(ids), list(embeddings or ())


def _compute(ids: list[int], embeddings: Sequence[MMEmbedding] | None, cache: Cache) -> None:
    request = _core.Request()
    request.max_tokens = 1  # A request for none computes nothing.
    prompt, media = engine_prompt(ids, embeddings, cache.config.vocab_size)
    [generation] = cache._running().submit([request.for_prompt(prompt, media, None)])
    generation.finish()


def _refuse_states(states: object) -> None:
    if states:
        raise _arguments.unsupported("recurrent_states", "the engine keeps them with the cache, so pass None")
