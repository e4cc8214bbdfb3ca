"""Takes pictures through decoding and the tower, skipping both for a file whose embeddings are still cached."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from trelliq import _checks, _core
from trelliq._errors import ArgumentError
from trelliq._info import ModelInfo
from trelliq._media import FrameOptions, Media, Picture

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from trelliq._media.videos import Frames

interruption: ContextVar[_core.Interruption] = ContextVar("interruption", default=_core.Interruption())  # noqa: B039
"""Set by whoever may want to stop this thread's encoding. Nobody requests the default."""

_MOST_KNOWN_FILES = 8192


class Encoder:
    def __init__(self, engine: _core.Engine, info: ModelInfo, context: int) -> None:
        self._engine = engine
        self._info = info
        self._context = context
        self._known_files: dict[Hashable, list[int]] = {}  # The ids of their media, the latest used last.
        self._lock = threading.Lock()

    def encode(self, pictures: list[Picture], *, local_files: bool) -> list[Media]:
        """Together they must fit in the context, so a prompt with too many is refused part of the way in."""
        media, room = [], self._context
        for picture in pictures:
            with _named(picture):
                self._check_kind(picture)
                media.append(self._encode(picture, room, local_files))
            room = max(room - media[-1].tokens, 0)
        return media

    def encode_given(self, name: str, media: object, *, local_files: bool = True) -> list[Media]:
        """An argument that lists `Media`, or images still to be encoded."""
        if media is None:
            return []
        if not _checks.is_list(media):
            raise _checks.invalid(name, "a list of what encode_image and encode_video return", media)
        pictures = [
            Picture(f"{name}[{index}]", item.kind if isinstance(item, Media) else "image", item)
            for index, item in enumerate(media)
        ]
        return self.encode(pictures, local_files=local_files)

    def pixels(self, picture: Picture) -> NDArray[np.float32]:
        from trelliq._media import files, images, videos

        self._check_kind(picture)
        if picture.kind == "image":
            return self._engine.image_pixels(images.read(picture.source, local_files=True))
        with ExitStack() as stack:
            frames: Frames
            if files.is_file(picture.source):
                file = stack.enter_context(files.opened(picture.source, videos.MAX_FILE_BYTES, local_files=True))
                frames = videos.from_file(file, interruption.get().check)
            else:
                frames = videos.Listed(picture.source, picture.frames.fps, local_files=True)
            return self._engine.clip_pixels(self._clip(frames, picture.frames, self._context))

    def _check_kind(self, picture: Picture) -> None:
        if not self._info.takes_images:
            raise ArgumentError(self._info.no_images_reason)
        if picture.kind == "video" and not self._info.takes_video:
            self._engine.sample_video(_core.Video(1, 1, 1, None, None, None), 0)  # It raises the reason.

    def _encode(self, picture: Picture, room: int, local_files: bool) -> Media:
        if isinstance(picture.source, Media):
            return picture.source
        encode = self._image if picture.kind == "image" else self._video
        return Media(encode(picture, room, local_files), self._info.picture_style)

    def _image(self, picture: Picture, room: int, local_files: bool) -> _core.Media:
        from trelliq._media import files, images

        def encode(rgb: images.Rgb) -> _core.Media:
            return self._engine.encode_image(rgb, room, interruption.get())

        if not files.is_file(picture.source):
            return encode(images.read(picture.source, local_files=local_files))
        with files.opened(picture.source, images.MAX_FILE_BYTES, local_files=local_files) as file:
            return self._recall_or(lambda: encode(images.decode(file)), file.digest())

    def _video(self, picture: Picture, room: int, local_files: bool) -> _core.Media:
        from trelliq._media import files, images, videos

        source, options, stop = picture.source, picture.frames, interruption.get()

        def encode(frames: Frames) -> _core.Media:
            return self._engine.encode_clip(self._clip(frames, options, room), stop)

        def encode_listed() -> _core.Media:
            return encode(videos.Listed(source, options.fps, local_files=local_files))

        def digest(frame: object) -> bytes:
            stop.check()
            with files.opened(frame, images.MAX_FILE_BYTES, local_files=local_files) as file:
                return file.digest()

        if files.is_file(source):
            with files.opened(source, videos.MAX_FILE_BYTES, local_files=local_files) as file:
                return self._recall_or(lambda: encode(videos.from_file(file, stop.check)), (file.digest(), options))
        if _checks.is_list(source) and all(map(files.is_file, source)):
            return self._recall_or(
                encode_listed, ("list", hashlib.sha256(b"".join(map(digest, source))).digest(), options)
            )
        return encode_listed()

    def _clip(self, frames: Frames, options: FrameOptions, room: int) -> _core.Clip:
        height, width, _ = frames.first.shape
        source_fps = options.source_fps or frames.fps
        while True:
            count = frames.count
            video = _core.Video(count, height, width, source_fps, options.fps, options.max_frames)
            clip = self._engine.sample_video(video, room)
            for frame in frames.take(clip.wanted):
                interruption.get().check()
                clip.add(frame)
            if frames.count == count:
                return clip

    def _recall_or(self, encode: Callable[[], _core.Media], key: Hashable) -> _core.Media:
        with self._lock:
            known = self._known_files.get(key)
        media = (None if known is None else self._engine.recall(known)) or encode()
        with self._lock:
            self._known_files.pop(key, None)
            self._known_files[key] = media.id
            if len(self._known_files) > _MOST_KNOWN_FILES:
                del self._known_files[next(iter(self._known_files))]
        return media


@contextmanager
def _named(picture: Picture) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        if not picture.name:
            raise
        raise type(error)(f"{picture.name}: {error}") from None
