"""From a user's picture to a `Media`. The decoders are imported on use, as their libraries are slow to load."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Literal, TypeAlias

from trelliq import _checks, _core
from trelliq._errors import ArgumentError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Kind: TypeAlias = Literal["image", "video"]


class Media:
    """An image or a video as a model's tower has encoded it. Made by `LLM.encode_image` and `LLM.encode_video`."""

    _encoded: _core.Media
    _style: str

    def __init__(self) -> None:
        raise TypeError("A Media is made by LLM.encode_image or LLM.encode_video.")

    @classmethod
    def _of(cls, encoded: _core.Media, style: str) -> Media:
        media = cls.__new__(cls)
        media._encoded, media._style = encoded, style
        return media

    @property
    def kind(self) -> Kind:
        return "video" if self._encoded.seconds else "image"

    @property
    def tokens(self) -> int:
        return self._encoded.tokens

    @property
    def placeholder(self) -> int:
        """The id that stands for each of its tokens in a prompt."""
        return self._encoded.placeholder

    @property
    def grid(self) -> tuple[int, int, int]:
        """Its tokens as frames, rows and columns. Each such frame is a pair of sampled ones."""
        return self._encoded.frames, self._encoded.rows, self._encoded.columns

    @property
    def seconds(self) -> list[float]:
        """The time of each of the grid's frames; empty for an image."""
        return self._encoded.seconds

    @property
    def embeddings(self) -> NDArray[np.float32]:
        """Read-only, of shape [tokens, parts, hidden_size]. Part 0 replaces the placeholder's embedding."""
        return self._encoded.embeddings()

    def __deepcopy__(self, memo: object) -> Media:
        """It never changes, and conversations that hold it get copied."""
        return self

    def __repr__(self) -> str:
        return f"<trelliq.Media {self.kind} of {self.tokens} tokens>"


@dataclass(frozen=True)
class Prompt:
    """Token ids, and the media that take the places of their placeholders."""

    token_ids: list[int]
    media: list[Media]


def encoded(media: list[Media]) -> list[_core.Media]:
    return [item._encoded for item in media]


@dataclass(frozen=True)
class FrameOptions:
    """How to sample a video."""

    fps: float | None = None
    max_frames: int | None = None
    source_fps: float | None = None

    @classmethod
    def checked(cls, fps: object, max_frames: object, source_fps: object) -> FrameOptions:
        return cls(
            _rate("fps", fps),
            None if max_frames is None else _checks.integer("max_frames", max_frames, 1),
            _rate("source_fps", source_fps),
        )


def _rate(name: str, value: object) -> float | None:
    if value is None:
        return None
    rate = _checks.number(name, float(value) if isinstance(value, Fraction) else value)  # As PyAV gives rates.
    if rate <= 0:
        raise _checks.invalid(name, "above 0", value)
    return rate


@dataclass(frozen=True, eq=False)
class Picture:
    """An image or a video as a caller gave it."""

    name: str
    """How errors refer to it; empty if a call has only this one."""
    kind: Kind
    source: object
    frames: FrameOptions = FrameOptions()

    def __post_init__(self) -> None:
        if not isinstance(self.source, Media):
            return
        name = self.name or "source"
        if self.source.kind != self.kind:
            raise _checks.invalid(name, f"a Media of the kind {self.kind!r}", self.source)
        if given := [key for key, value in vars(self.frames).items() if value is not None]:
            raise ArgumentError(f"{name} is a Media, whose frames are chosen already. Give {given[0]} with its file.")
