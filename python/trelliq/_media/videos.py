"""Videos in any form, as frames that are decoded when they are wanted."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from PIL import Image

from trelliq import _checks
from trelliq._errors import ArgumentError
from trelliq._media import images
from trelliq._media.files import File
from trelliq._media.images import Rgb

MAX_FILE_BYTES = 4 << 30
MAX_FRAMES = 1_000_000
_MAX_ANIMATION_PIXELS = 2**32


class Frames(Protocol):
    count: int
    fps: float | None
    first: Rgb

    def take(self, wanted: Sequence[int]) -> Iterator[Rgb]:
        """The frames with these numbers, which never fall. If it ends early, `count` has been corrected."""


def check_length(label: str, count: int, frame_pixels: int, max_pixels: int) -> None:
    if count > (most := min(MAX_FRAMES, max_pixels // frame_pixels)):
        raise ArgumentError(f"{label} is too long: at its size the limit is {most:,} frames. Cut it, or scale it down.")


def from_file(file: File, check: Callable[[], None]) -> Frames:
    """`check` is called between frames, and raises to stop."""
    if (image := images.identify(file)) is not None:
        return _Animation(file, image, check)
    try:
        from trelliq._media.video_files import VideoFile
    except ImportError as error:
        raise ArgumentError(
            f'Video files need PyAV ({error}). Run `pip install "trelliq[video]"`, or give a list of frames.'
        ) from None
    return VideoFile(file, check)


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
        self.first = self._read(0)

    def take(self, wanted: Sequence[int]) -> Iterator[Rgb]:
        return (self._read(index) if index else self.first for index in wanted)

    def _read(self, index: int) -> Rgb:
        try:
            return images.read(self._frames[index], local_files=self._local_files)
        except ArgumentError as error:
            raise ArgumentError(f"Frame {index}: {error}") from None


class _Animation:
    """A GIF or its like. Pillow composes their frames, and a still is a video of one."""

    def __init__(self, file: File, image: Image.Image, check: Callable[[], None]) -> None:
        self._file = file
        self._image = image
        self._check = check
        with images.decoding(file):
            # A camera's JPEG can hold a preview or a depth map as a second picture.
            self.count: int = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
            self.first = images.upright_rgb(self._at(0))
            milliseconds = sum(self._at(index).info.get("duration") or 0 for index in range(self.count))
        self.fps: float | None = 1000 * self.count / milliseconds if milliseconds > 0 else None

    def take(self, wanted: Sequence[int]) -> Iterator[Rgb]:
        for index in wanted:
            with images.decoding(self._file):
                frame = images.upright_rgb(self._at(index)) if index else self.first
            yield frame

    def _at(self, index: int) -> Image.Image:
        self._check()
        self._image.seek(index)
        width, height = self._image.size  # A later frame can be larger.
        images.check_size(self._file.label, width, height)
        check_length(self._file.label, self.count, width * height, _MAX_ANIMATION_PIXELS)
        self._image.load()
        return self._image
