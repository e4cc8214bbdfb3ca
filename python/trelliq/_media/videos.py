"""Videos in any form, as frames that are decoded when they are wanted."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from trelliq import _checks
from trelliq._errors import ArgumentError
from trelliq._media import images
from trelliq._media.images import Rgb

MAX_FILE_BYTES = 4 << 30
MAX_FRAMES = 1_000_000


class Frames(Protocol):
    count: int
    fps: float | None
    times: Sequence[float]
    """In seconds, the start of each frame and the end of the last. Empty if they aren't known."""
    first: Rgb

    def take(self, wanted: Sequence[int]) -> Iterator[Rgb]:
        """The frames with these numbers, which never fall. If it ends early, `count` and `times` are corrected."""


def check_length(label: str, count: int, most: int) -> None:
    if count > most:
        raise ArgumentError(f"{label} is too long: at its size the limit is {most:,} frames. Cut it, or scale it down.")


class Listed:
    """A list of images, or an array of them."""

    def __init__(self, source: object, fps: float | None, *, local_files: bool) -> None:
        frames: Any = images.as_array(source) if images.is_array(source) else source
        if not (_checks.is_list(frames) or getattr(frames, "ndim", 0) == 4) or len(frames) == 0:
            expected = "a path, a data URL, bytes, a non-empty list of images or a four-dimensional array"
            raise _checks.invalid("A video", expected, source)
        self._frames = frames
        self._local_files = local_files
        self.count = len(frames)
        self.fps = fps
        self.times: Sequence[float] = []
        self.first = self._read(0)

    def take(self, wanted: Sequence[int]) -> Iterator[Rgb]:
        return (self._read(index) if index else self.first for index in wanted)

    def _read(self, index: int) -> Rgb:
        try:
            return images.read(self._frames[index], local_files=self._local_files)
        except ArgumentError as error:
            raise ArgumentError(f"Frame {index}: {error}") from None
