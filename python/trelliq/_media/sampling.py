"""From a video's source to the clip of its frames that the model takes."""

import bisect
import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

from PIL import Image

from trelliq import _core
from trelliq._errors import ArgumentError
from trelliq._media import FrameOptions, animations, images, videos
from trelliq._media.files import File
from trelliq._media.videos import Frames

_USUAL_FPS = 2  # What the processors take.


class Sampler:
    def __init__(self, engine: _core.Engine, options: FrameOptions, room: int, check: Callable[[], None]) -> None:
        """`check` is called between frames, and raises to stop."""
        self._engine = engine
        self._options = options
        self._room = room
        self._check = check

    def from_file(self, file: File) -> _core.Clip:
        if (image := images.identify(file)) is not None:
            return self._clip(animations.Animation(file.label, image, self._check, file.stream), self._options)
        try:
            from trelliq._media.video_files import VideoFile
        except ImportError as error:
            raise ArgumentError(
                f'Video files need PyAV ({error}). Run `pip install "trelliq[video]"`, or give a list of frames.'
            ) from None
        return self._clip(VideoFile(file, self._check), self._options)

    def from_frames(self, source: object, *, local_files: bool) -> _core.Clip:
        options = self._options
        if isinstance(source, Image.Image):
            with animations.borrowed(source, self._check) as animation:
                return self._clip(animation, options)
        frames = videos.Listed(source, options.fps, local_files=local_files)
        if options.max_frames and not options.fps:
            options = replace(options, fps=options.source_fps or _core.ASSUMED_FPS)
        clip = self._clip(frames, options)
        if options == FrameOptions() and (taken := len(set(clip.wanted))) < frames.count:
            _warn(
                f"Only {taken} of the video's {frames.count} frames are used, as a list is taken to run at "
                f"{_core.ASSUMED_FPS:g} frames a second. To use them all, pass fps with their real rate, or "
                f"max_frames={frames.count}. To have them sampled, pass source_fps."
            )
        return clip

    def _clip(self, frames: Frames, options: FrameOptions) -> _core.Clip:
        height, width, _ = frames.first.shape
        while True:
            count, times = frames.count, frames.times
            ticks, rate = count, options.source_fps or frames.fps
            if by_time := not options.source_fps and _is_uneven(times):
                ticks, rate = _even_rate(times, options.fps or _USUAL_FPS)
            video = _core.Video(ticks, height, width, rate, options.fps, options.max_frames)
            clip = self._engine.start_clip(video, self._room)
            for frame in frames.take(_on_screen(times, clip.wanted, rate) if by_time and rate else clip.wanted):
                self._check()
                clip.add(frame)
            if frames.count == count:
                return clip


def _is_uneven(times: Sequence[float]) -> bool:
    """Rounded times, jitter and a dropped frame don't count."""
    if len(times) < 3 or times[-1] <= times[0]:
        return False
    gap = (times[-1] - times[0]) / (len(times) - 1)
    return any(abs(time - times[0] - index * gap) > min(gap, 0.1) for index, time in enumerate(times))


def _even_rate(times: Sequence[float], least: float) -> tuple[int, float]:
    """The frames and the rate of an even video of the same length: as many as it has, or `least` a second."""
    seconds = times[-1] - times[0]
    rate = min(max((len(times) - 1) / seconds, least), videos.MAX_FRAMES / seconds)
    return math.ceil(seconds * rate - 1e-6), rate


def _on_screen(times: Sequence[float], ticks: Sequence[int], rate: float) -> list[int]:
    return [bisect.bisect(times, times[0] + tick / rate + 1e-6, hi=len(times) - 1) - 1 for tick in ticks]


def _warn(message: str) -> None:
    """Points at the line that called Trelliq."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("trelliq."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
