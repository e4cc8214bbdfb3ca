"""Takes pictures through decoding and the tower, skipping both for a file whose embeddings are still cached."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias

from trelliq import _checks, _core
from trelliq._errors import ArgumentError
from trelliq._info import ModelInfo
from trelliq._media import Media, Picture, Prompt

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from trelliq._media.files import File
    from trelliq._media.images import Rgb

    Decoded: TypeAlias = Rgb | _core.Clip

interruption: ContextVar[_core.Interruption] = ContextVar("interruption", default=_core.Interruption())  # noqa: B039
"""Set by whoever may want to stop this thread's encoding. Nobody requests the default."""

_MOST_KNOWN_FILES = 8192
# Decoded pictures are large, and the tower takes one at a time.
_MOST_AT_ONCE = {"image": 4, "video": 2}


class Encoder:
    def __init__(self, engine: _core.Engine, info: ModelInfo, context: int) -> None:
        self._engine = engine
        self._info = info
        self._context = context
        self._known_files: dict[Hashable, list[int]] = {}  # The ids of their media, the latest used last.
        self._lock = threading.Lock()
        self._turns = {kind: threading.Semaphore(most) for kind, most in _MOST_AT_ONCE.items()}

    def encode(self, pictures: list[Picture], *, local_files: bool) -> list[Media]:
        """Together they must fit in the context, so a prompt with too many is refused part of the way in."""
        # What is cached is taken first, since encoding the others could evict it.
        if sum(not isinstance(picture.source, Media) for picture in pictures) > 1:
            pictures = [self._recalled(picture, local_files) for picture in pictures]
        room = self._context - sum(picture.source.tokens for picture in pictures if isinstance(picture.source, Media))
        media = []
        for picture in pictures:
            with _named(picture):
                self._check_kind(picture)
                if isinstance(picture.source, Media):
                    media.append(picture.source)
                else:
                    media.append(self._encode(picture, max(room, 0), local_files))
                    room -= media[-1].tokens
        return media

    def with_media(self, name: str, ids: object, media: object, *, index: str = "", local_files: bool = True) -> Prompt:
        """The arguments of a call that takes a `Prompt`, or token ids and their media."""
        if isinstance(ids, Prompt):
            if media is not None and (not _checks.is_list(media) or len(media) > 0):
                raise ArgumentError(f"{name} is a Prompt, which has its own media. Leave media out.")
            media, ids = ids.media, ids.token_ids
        tokens = _checks.token_ids(name, ids, self._info.vocab_size)
        return Prompt(tokens, self.encode_given(f"media{index}", media, local_files=local_files))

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
        self._check_kind(picture)
        with _opened(picture, local_files=True) as file, self._turn(picture):
            decoded = self._decode(picture, file, self._context, local_files=True)
            if isinstance(decoded, _core.Clip):
                return self._engine.clip_pixels(decoded)
            return self._engine.image_pixels(decoded)

    def _check_kind(self, picture: Picture) -> None:
        if not self._info.takes_images:
            raise ArgumentError(self._info.no_images_reason)
        if picture.kind == "video" and not self._info.takes_video:
            self._engine.start_clip(_core.Video(1, 1, 1, None, None, None), 0)  # It raises the reason.

    def _recalled(self, picture: Picture, local_files: bool) -> Picture:
        """With its `Media` as the source, if that is cached."""
        if isinstance(picture.source, Media):
            return picture
        with _named(picture):
            self._check_kind(picture)
            picture = _rereadable(picture)
            with _opened(picture, local_files) as file:
                key = _file_key(picture, file, local_files)
            found = self._recall_content(picture, local_files) if key is None else self._recall_file(key)
        if found is None:
            return picture
        return Picture(picture.name, picture.kind, Media._of(found, self._info.picture_style))

    def _encode(self, picture: Picture, room: int, local_files: bool) -> Media:
        picture = _rereadable(picture)
        with _opened(picture, local_files) as file:
            key = _file_key(picture, file, local_files)
            if (media := self._recall_file(key)) is None:
                with self._turn(picture):
                    media = self._run_tower(self._decode(picture, file, room, local_files), room)
                self._remember(key, media)
        return Media._of(media, self._info.picture_style)

    def _decode(self, picture: Picture, file: File | None, room: int, local_files: bool) -> Decoded:
        from trelliq._media import images, sampling

        if picture.kind == "image":
            return images.decode(file) if file else images.read(picture.source, local_files=local_files)
        sampler = sampling.Sampler(self._engine, picture.frames, room, interruption.get().check)
        return sampler.from_file(file) if file else sampler.from_frames(picture.source, local_files=local_files)

    def _run_tower(self, decoded: Decoded, room: int) -> _core.Media:
        if isinstance(decoded, _core.Clip):
            return self._engine.encode_clip(decoded, room, interruption.get())
        return self._engine.encode_image(decoded, room, interruption.get())

    def _recall_content(self, picture: Picture, local_files: bool) -> _core.Media | None:
        with self._turn(picture):
            decoded = self._decode(picture, None, self._context, local_files)
            if isinstance(decoded, _core.Clip):
                return self._engine.recall_clip(decoded)
            return self._engine.recall_image(decoded)

    def _recall_file(self, key: Hashable) -> _core.Media | None:
        with self._lock:
            known = self._known_files.get(key)
        media = None if known is None else self._engine.recall(known)
        if media is not None:
            self._remember(key, media)
        return media

    def _remember(self, key: Hashable, media: _core.Media) -> None:
        if key is None:
            return
        with self._lock:
            self._known_files.pop(key, None)
            self._known_files[key] = media.id
            if len(self._known_files) > _MOST_KNOWN_FILES:
                del self._known_files[next(iter(self._known_files))]

    @contextmanager
    def _turn(self, picture: Picture) -> Iterator[None]:
        while not self._turns[picture.kind].acquire(timeout=0.05):
            interruption.get().check()
        try:
            yield
        finally:
            self._turns[picture.kind].release()


def _max_file_bytes(picture: Picture) -> int:
    from trelliq._media import images, videos

    return images.MAX_FILE_BYTES if picture.kind == "image" else videos.MAX_FILE_BYTES


def _rereadable(picture: Picture) -> Picture:
    from trelliq._media import files, images

    if isinstance(picture.source, list | tuple) and picture.kind == "video":
        return replace(picture, source=[files.rereadable(frame, images.MAX_FILE_BYTES) for frame in picture.source])
    return replace(picture, source=files.rereadable(picture.source, _max_file_bytes(picture)))


def _opened(picture: Picture, local_files: bool) -> AbstractContextManager[File | None]:
    from trelliq._media import files

    if not files.is_file(picture.source):
        return nullcontext()
    return files.opened(picture.source, _max_file_bytes(picture), local_files=local_files)


def _file_key(picture: Picture, file: File | None, local_files: bool) -> Hashable:
    """What tells a file, or a list of them, from others without decoding. None for any other source."""
    from trelliq._media import files, images

    if file is not None:
        return picture.kind, file.digest(), picture.frames
    frames = picture.source
    if picture.kind == "image" or not _checks.is_list(frames) or not all(map(files.is_file, frames)):
        return None
    hasher = hashlib.sha256()
    for frame in frames:
        interruption.get().check()
        with files.opened(frame, images.MAX_FILE_BYTES, local_files=local_files) as each:
            hasher.update(each.digest())
    return "list", hasher.digest(), picture.frames


@contextmanager
def _named(picture: Picture) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        if not picture.name:
            raise
        raise type(error)(f"{picture.name}: {error}") from None
