"""How a generator reaches the engine that serves a model and a cache."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from exllamav3.cache.cache import Cache
from trelliq import _core

if TYPE_CHECKING:
    from exllamav3.model import Model


class EngineLink:
    """Making one applies its settings. If they are new, that ends the requests of the cache's other links.

    Args:
        draft_model: A loaded "mtp" component or small text model. Without it and `ngram`, the model keeps its drafter,
            which at first is its MTP layer if it has one.
        max_drafts: From 1 to _core.MAX_DRAFTS.
        host_bytes: Host memory for spilled pages and snapshots of recurrent state. None is the engine's choice.
        max_sequences: The most requests that run at once. With recurrent state, the cache says that instead.
        on_reset: A bound method, held weakly. It is called, on the thread that caused it, just before the engine is
            closed by an unload, `Cache.clear()` or new settings. Its requests then end as "cancelled".
    """

    def __init__(
        self,
        model: Model,
        cache: Cache,
        *,
        draft_model: Model | None = None,
        ngram: bool = False,
        max_drafts: int | None = None,
        adaptive_drafts: bool = True,
        chunk_tokens: int | None = None,
        host_bytes: int | None = None,
        max_sequences: int | None = None,
        on_reset: Callable[[], None] | None = None,
    ) -> None:
        self._cache = model._own(cache)
        self.info = model.config._info
        with model._lock:
            cache._configure(
                replace(
                    cache._settings,
                    max_drafts=max_drafts,
                    adaptive_drafts=adaptive_drafts,
                    chunk_tokens=chunk_tokens,
                    host_bytes=host_bytes,
                    max_sequences=cache._settings.max_sequences if model.caps["recurrent_states"] else max_sequences,
                )
            )
            model._draft_with(draft_model, ngram=ngram)
            cache._running()
            if on_reset is not None:
                cache._listeners.append(weakref.WeakMethod(on_reset))

    @property
    def engine(self) -> _core.Engine:
        """Fetch it for each use: it is a new one after a reset. Raises RuntimeError while the model isn't loaded."""
        return self._cache._running()

    @property
    def context(self) -> int:
        """The longest sequence."""
        return self._cache.max_num_tokens

    @property
    def resets(self) -> int:
        """Goes up each time that the engine is closed."""
        return self._cache._resets
