"""A cache's settings, and the engine that serves it while its model is loaded."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from exllamav3 import _arguments
from exllamav3.cache._sequence import HeldSequence
from trelliq import _checks, _core
from trelliq._drafting import engine_options
from trelliq._load import cache_options

if TYPE_CHECKING:
    from exllamav3.model import Model

PAGE_SIZE = 256


class CacheLayer:
    """Its subclasses name a cache's type, and are never instantiated."""

    _type: ClassVar[str]
    """Trelliq's name for it. It isn't inherited, since a caller's subclass means to store something else."""


class CacheLayer_fp16(CacheLayer):
    _type = "f16"


class CacheLayer_quant(CacheLayer):
    """Takes `k_bits` and `v_bits`, from 2 to 8."""

    _type = "k{k_bits}v{v_bits}"


@dataclass(frozen=True)
class Settings:
    tokens: int
    type: str = "f16"
    max_sequences: int | None = None
    host_bytes: int | None = None
    max_drafts: int | None = None
    adaptive_drafts: bool = True
    chunk_tokens: int | None = None

    def options(self) -> tuple[_core.CacheOptions, _core.EngineOptions]:
        engine = engine_options(False, self.max_drafts, self.adaptive_drafts)
        engine.chunk_tokens = self.chunk_tokens
        return cache_options(self.tokens, self.type, self.host_bytes, None, self.max_sequences), engine


class Cache:
    """Takes its memory when its model is loaded, or at once if it already is, and gives it back at the unload.

    Args:
        max_num_tokens: For all running jobs together; a multiple of 256.
        max_batch_size: The most jobs that run at once on a model with recurrent state. By default, what fits.
        max_history: Not needed: recurrent state can always rewind as far as drafting takes.
    """

    def __init__(
        self,
        model: Model,
        max_num_tokens: int,
        layer_type: type[CacheLayer] | None = None,
        max_batch_size: int | None = None,
        max_history: int = 0,
        **kwargs: object,
    ) -> None:
        tokens = _checks.integer("max_num_tokens", max_num_tokens, PAGE_SIZE)
        if tokens % PAGE_SIZE:
            raise _checks.invalid("max_num_tokens", f"a multiple of {PAGE_SIZE}", tokens)
        if max_batch_size is not None:
            max_batch_size = min(_checks.integer("max_batch_size", max_batch_size, 1), _core.MAX_SEQUENCES)
        _checks.integer("max_history", max_history, 0)
        self.model = model
        self.config = model.config
        self.max_num_tokens = tokens
        self.layer_type = layer_type or CacheLayer_fp16
        slots = max_batch_size if model.caps["recurrent_states"] else None
        self._settings = Settings(tokens, _type_name(self.layer_type, kwargs), slots)
        self._engine: _core.Engine | None = None
        self._sequence: HeldSequence | None = None
        self._listeners: list[weakref.WeakMethod[Callable[[], None]]] = []
        self._resets = 0
        model._attach(self)

    def clear(self) -> None:
        """Cancels every job, and forgets all prefixes."""
        with self.model._lock:
            was_running = self._engine is not None
            self._stop()
            if was_running:
                self._running()

    def _configure(self, settings: Settings) -> None:
        settings.options()  # Bad ones must leave the running engine alone.
        if settings != self._settings:
            self._stop()
            self._settings = settings

    def _running(self) -> _core.Engine:
        if (engine := self._engine) is not None:
            return engine
        with self.model._lock:
            weights = self.model._loaded_weights()  # If it reads them, it starts this engine too.
            if self._engine is None:
                self._engine = weights.start(self._settings)
            return self._engine

    def _held_sequence(self) -> HeldSequence:
        """Use it under the model's lock."""
        if self._sequence is None:
            self._sequence = HeldSequence(self._running())
        return self._sequence

    def _stop(self) -> None:
        if self._engine is None:
            return
        self._sequence = None
        # In this order, whoever reads the new count gets the new engine.
        engine, self._engine = self._engine, None
        self._resets += 1
        self._listeners = [listener for listener in self._listeners if listener() is not None]
        for listener in self._listeners:
            if notify := listener():
                notify()
        engine.close()


def _type_name(layer_type: object, arguments: dict[str, object]) -> str:
    name = vars(layer_type).get("_type") if isinstance(layer_type, type) else None
    if not isinstance(name, str):
        raise _arguments.unsupported(
            f"the layer_type {getattr(layer_type, '__name__', layer_type)}",
            "use CacheLayer_fp16, CacheLayer_quant or exllamav3_opt's CacheLayer_fp8",
        )
    if layer_type is CacheLayer_quant:
        name = name.format(
            **{key: _checks.integer(key, arguments.pop(key, None), 2, 8) for key in ("k_bits", "v_bits")}
        )
    _arguments.refuse_unknown("Cache", arguments)
    return name
