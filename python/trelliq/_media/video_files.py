"""Video files, through PyAV."""

import itertools
import math
import statistics
import struct
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import av
import numpy as np
from av.container import InputContainer

from trelliq._errors import ArgumentError
from trelliq._media import files, images, videos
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
            self.times: Sequence[float] = []
            self.count, self.fps = self._measure(container, stream)
        with self._opened() as (container, stream):
            first = next(container.decode(stream), None)
            if first is None:
                raise files.damaged(file.label, "no frame can be decoded")
            self._transposed, self._down, self._across = _orientation(first)
            self.first = self._upright(first)

    def take(self, wanted: Sequence[int]) -> Iterator[Rgb]:
        uses = Counter(wanted)
        decoded = pixels = 0
        with self._opened() as (container, stream):
            stream.thread_type = "AUTO"
            for frame in container.decode(stream):
                self._check()
                pixels = max(pixels, frame.width * frame.height)
                self._check_length(self.count, pixels)
                if uses[decoded]:
                    yield from [self._upright(frame)] * uses[decoded]
                if decoded == wanted[-1]:
                    return
                decoded += 1
        # Some packets give no picture, such as those before a cut's first key frame.
        self.count, self.times = decoded, self.times[-decoded - 1 :]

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
        with container, images.decoding(self._file.label):
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
                raise ArgumentError(f"{self._file.label} has no video that FFmpeg can decode. Convert it to H.264.")
            stream.codec_context.options = dict(_CODEC_OPTIONS)
            yield container, stream

    def _measure(self, container: InputContainer, stream: av.VideoStream) -> tuple[int, float | None]:
        """The frames and their rate, from the packets: many headers have no count, and a trimmed file's is too high."""
        count, whole, timed, last_length = 0, True, True, 0.0
        starts: list[float] = []
        clock = -math.inf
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
                self._check_length(count, stream.width * stream.height)
                starts.append(start)
                if start == last:
                    last_length = tick * (packet.duration or 0)
                # Some containers time only some frames, and in joined streams the clock starts again.
                timed &= (packet.pts, packet.dts) != (None, None)
                if packet.dts is not None:
                    timed, clock = timed and packet.dts >= clock, packet.dts
        if timed and count > 1:
            starts.sort()
            usual = statistics.median_low(after - before for before, after in itertools.pairwise(starts))
            self.times = [*starts, starts[-1] + max(last_length, usual)]
        rate = float(stream.average_rate or stream.guessed_rate or 0) or None
        if not container.format.name.startswith(_WITH_A_LENGTH):
            return count, rate

        last_frame = 1 / (rate or 1)  # Its own length may not be stored.
        if not whole or reached + last_frame + 0.1 < 0.9 * (container.duration or 0) / av.time_base:
            raise files.damaged(self._file.label, f"it breaks off after {reached:.1f} seconds")
        if stream.frames == 0 and last > first:
            # A screen or a browser records at no fixed rate, whatever the header says.
            measured = (count - 1) / (last - first)
            rate = rate if rate and math.isclose(rate, measured, rel_tol=0.02) else measured
        return count, rate

    def _check_length(self, count: int, frame_pixels: int) -> None:
        videos.check_length(self._file.label, count, min(videos.MAX_FRAMES, _MAX_PIXELS // frame_pixels))

    def _upright(self, frame: av.VideoFrame) -> Rgb:
        rgb = frame.to_ndarray(format="rgb24")
        turned = rgb.swapaxes(0, 1) if self._transposed else rgb
        return np.ascontiguousarray(turned[:: self._down, :: self._across], np.uint8)


def _orientation(frame: av.VideoFrame) -> tuple[bool, int, int]:
    """Whether to swap rows and columns, and then the direction of each: 1 or -1."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, 1, 1
    # A stored pixel (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    transposed = abs(b) > abs(a)
    down, across = (b, c) if transposed else (d, a)
    return transposed, -1 if down < 0 else 1, -1 if across < 0 else 1
