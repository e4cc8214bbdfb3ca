"""Video files, through PyAV."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import av
import numpy as np
from av.container import InputContainer

from trelliq._errors import ArgumentError
from trelliq._media import images, videos
from trelliq._media.files import File
from trelliq._media.images import Rgb

_MAX_PIXELS = 2**38
# FFmpeg also has formats that name other files and URLs. These hold all their frames, and no protocol is allowed.
_CONTAINER_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,flv,ogg,asf", "protocol_whitelist": "none"}
# The others are streams, which may start and end anywhere.
_WITH_A_LENGTH = ("mov", "matroska", "avi", "asf")
# A header can understate the size of the frames.
_CODEC_OPTIONS = {"max_pixels": str(images.MAX_PIXELS)}


class VideoFile:
    def __init__(self, file: File, check: Callable[[], None]) -> None:
        self._file = file
        self._check = check
        with self._opened() as (container, stream):
            if stream.width * stream.height == 0:
                raise ArgumentError(
                    f"{file.label} is damaged, or its frames are too large: the limit is {images.MAX_PIXELS:,} pixels."
                )
            images.check_size(file.label, stream.width, stream.height)
            self.count, self.fps = self._measure(container, stream)
        with self._opened() as (container, stream):
            first = next(container.decode(stream), None)
            if first is None:
                raise file.damaged("no frame can be decoded")
            self._quarter_turns = round(first.rotation / 90)
            self.first = self._upright(first)

    def take(self, wanted: Sequence[int]) -> Iterator[Rgb]:
        uses = Counter(wanted)
        decoded = pixels = 0
        with self._opened() as (container, stream):
            stream.thread_type = "AUTO"
            for frame in container.decode(stream):
                self._check()
                pixels = max(pixels, frame.width * frame.height)
                videos.check_length(self._file.label, self.count, pixels, _MAX_PIXELS)
                if uses[decoded]:
                    yield from [self._upright(frame)] * uses[decoded]
                if decoded == wanted[-1]:
                    return
                decoded += 1
        # Some packets give no picture, such as those before a cut's first key frame.
        self.count = decoded

    @contextmanager
    def _opened(self) -> Iterator[tuple[InputContainer, av.VideoStream]]:
        try:
            container = av.open(
                self._file.rewound(),
                "r",
                options=_CODEC_OPTIONS,
                container_options=_CONTAINER_OPTIONS,
                metadata_errors="replace",
            )
        except (av.FFmpegError, OSError, ValueError):
            raise ArgumentError(
                f"{self._file.label} is damaged or cut short, or is not an MP4, MOV, Matroska, WebM, AVI, MPEG, FLV, "
                "Ogg or ASF video. Save it again as one of those."
            ) from None
        with container, images.decoding(self._file):
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
                raise ArgumentError(f"{self._file.label} has no video that FFmpeg can decode. Convert it to H.264.")
            stream.codec_context.options = dict(_CODEC_OPTIONS)
            yield container, stream

    def _measure(self, container: InputContainer, stream: av.VideoStream) -> tuple[int, float | None]:
        """The frames and their rate, from the packets: many headers have no count, and a trimmed file's is too high."""
        count, whole = 0, True
        first, last, reached = math.inf, 0.0, 0.0  # Seconds: the starts of frames, and the end of any stream.
        for packet in container.demux():
            self._check()
            if packet.size == 0:
                continue
            tick = float(packet.time_base or 0)
            start = tick * ((packet.dts if packet.pts is None else packet.pts) or 0)
            reached = max(reached, start + tick * (packet.duration or 0))
            if packet.stream.index == stream.index and not packet.is_discard:
                count, whole, first, last = count + 1, not packet.is_corrupt, min(first, start), max(last, start)
                videos.check_length(self._file.label, count, stream.width * stream.height, _MAX_PIXELS)
        rate = float(stream.average_rate or stream.guessed_rate or 0) or None
        if not container.format.name.startswith(_WITH_A_LENGTH):
            return count, rate

        last_frame = 1 / (rate or 1)  # Its own length may not be stored.
        if not whole or reached + last_frame + 0.1 < 0.9 * (container.duration or 0) / av.time_base:
            raise self._file.damaged(f"it breaks off after {reached:.1f} seconds")
        if stream.frames == 0 and last > first:
            # A screen or a browser records at no fixed rate, whatever the header says.
            measured = (count - 1) / (last - first)
            rate = rate if rate and math.isclose(rate, measured, rel_tol=0.02) else measured
        return count, rate

    def _upright(self, frame: av.VideoFrame) -> Rgb:
        return np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), self._quarter_turns), np.uint8)
