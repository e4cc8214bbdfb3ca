"""Video files, through PyAV."""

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
            self.count = self._count_frames(container, stream)
            rate = stream.average_rate or stream.guessed_rate
            self.fps: float | None = float(rate) if rate else None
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

    def _count_frames(self, container: InputContainer, stream: av.VideoStream) -> int:
        """From the packets, without decoding: many headers have no count, and a trimmed file's is too high."""
        count, reached, whole = 0, 0.0, True
        for packet in container.demux():
            self._check()
            if packet.size == 0:
                continue
            if (start := packet.dts if packet.pts is None else packet.pts) is not None and packet.time_base:
                reached = max(reached, float((start + (packet.duration or 0)) * packet.time_base))
            if packet.stream.index == stream.index and not packet.is_discard:
                count, whole = count + 1, not packet.is_corrupt
                videos.check_length(self._file.label, count, stream.width * stream.height, _MAX_PIXELS)
        stated = (container.duration or 0) / av.time_base
        last_frame = 1 / float(stream.average_rate or 1)  # Its own length may not be stored.
        if count == 0 or not whole or reached + last_frame + 0.1 < 0.9 * stated:
            raise self._file.damaged(f"it breaks off after {reached:.1f} seconds")
        return count

    def _upright(self, frame: av.VideoFrame) -> Rgb:
        return np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), self._quarter_turns), np.uint8)
