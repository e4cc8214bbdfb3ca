"""A GIF or its like as a video. Pillow composes the frames, and a still is a video of one."""

import itertools
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import BinaryIO

from PIL import Image

from trelliq._media import images, videos
from trelliq._media.images import Rgb

# Every frame is composed on the whole canvas, however small the file. These take a few seconds.
_MAX_PIXELS = 2**29
_MAX_FRAMES = 20_000


class Animation:
    def __init__(self, label: str, image: Image.Image, check: Callable[[], None], stream: BinaryIO | None) -> None:
        """Without its file's `stream`, the image is a caller's, which other threads may have been given too."""
        self._label = label
        self._image = image
        self._check = check
        self._lock: AbstractContextManager[object] = nullcontext() if stream else images.loading
        with self._lock, images.decoding(label):
            stated = _stated_durations(image.format, stream) if stream else []
            self._check_size(len(stated))
            # A camera's JPEG can hold a preview or a depth map as a second picture.
            self.count: int = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
            self.first = images.upright_rgb(self._at(0))
            if len(stated) != self.count and image.format != "TIFF":
                stated = [self._at(index).info.get("duration") or 0 for index in range(self.count)]
        timed = len(stated) == self.count and sum(stated) > 0
        self.fps = 1000 * self.count / sum(stated) if timed else None
        self.times: Sequence[float] = (
            [time / 1000 for time in itertools.accumulate(stated, initial=0.0)] if timed else []
        )

    def take(self, wanted: Sequence[int]) -> Iterator[Rgb]:
        for index, uses in itertools.groupby(wanted):
            with self._lock, images.decoding(self._label):
                frame = images.upright_rgb(self._at(index)) if index else self.first
            yield from (frame for _ in uses)

    def _at(self, index: int) -> Image.Image:
        now = self._image.tell()
        # One at a time, as a later frame can be larger.
        for step in range(now if now <= index else 0, index + 1):
            self._check()
            self._image.seek(step)
            self._check_size(self.count)
            self._image.load()
        return self._image

    def _check_size(self, count: int) -> None:
        width, height = self._image.size
        images.check_size(self._label, width, height)
        videos.check_length(self._label, count, min(_MAX_FRAMES, _MAX_PIXELS // (width * height)))


@contextmanager
def borrowed(image: Image.Image, check: Callable[[], None]) -> Iterator[Animation]:
    """Leaves a caller's image at the frame where it was."""
    position = image.tell()
    try:
        yield Animation("The PIL image", image, check, None)
    finally:
        with images.loading, suppress(Exception):  # If it is damaged, that has been reported.
            image.seek(position)


def _stated_durations(kind: str | None, stream: BinaryIO) -> list[float]:
    """The frames' milliseconds, from their headers. Pillow tells them only by decoding each frame."""
    read = {"GIF": _gif_durations, "PNG": _png_durations, "WEBP": _webp_durations}.get(kind or "")
    if read is None:
        return []
    position = stream.tell()
    try:
        return list(itertools.islice(read(stream), _MAX_FRAMES + 1))
    except (struct.error, IndexError):
        return []
    finally:
        stream.seek(position)


def _gif_durations(stream: BinaryIO) -> Iterator[float]:
    def skip_palette(header: bytes, flags: int) -> None:
        stream.seek(3 << (header[flags] & 7) + 1 if header[flags] & 128 else 0, os.SEEK_CUR)

    stream.seek(0)
    skip_palette(stream.read(13), 10)
    duration = 0
    while (block := stream.read(1)) in (b"!", b","):
        if block == b",":
            skip_palette(stream.read(9), 8)
            stream.read(1)
            yield duration
            duration = 0
        elif stream.read(1) == b"\xf9":
            duration = 10 * struct.unpack("<2xHx", stream.read(5))[0]
        while size := stream.read(1)[0]:
            stream.seek(size, os.SEEK_CUR)


def _png_durations(stream: BinaryIO) -> Iterator[float]:
    start = stream.seek(8)
    while header := stream.read(8):
        size, name = struct.unpack(">I4s", header)
        if name == b"fcTL":
            numerator, denominator = struct.unpack(">20xHH", stream.read(24))
            yield 1000 * numerator / (denominator or 100)
        start = stream.seek(start + size + 12)


def _webp_durations(stream: BinaryIO) -> Iterator[float]:
    start = stream.seek(12)
    while header := stream.read(8):
        name, size = struct.unpack("<4sI", header)
        if name == b"ANMF":
            yield int.from_bytes(stream.read(15)[12:], "little")
        start = stream.seek(start + 8 + size + size % 2)
