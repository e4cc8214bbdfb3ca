"""Opens the file that a source names or holds. Nothing here reaches the network."""

import base64
import hashlib
import io
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO
from urllib.parse import unquote_to_bytes, urlsplit

from trelliq._errors import ArgumentError

_URL_SAFE = bytes.maketrans(b"-_", b"+/")


@dataclass(frozen=True)
class File:
    label: str
    """How errors refer to it, at the start of a sentence."""
    stream: BinaryIO

    def rewound(self) -> BinaryIO:
        self.stream.seek(0)
        return self.stream

    def digest(self) -> bytes:
        stream, hasher = self.rewound(), hashlib.sha256()
        while piece := stream.read(1 << 20):
            hasher.update(piece)
        return hasher.digest()


def damaged(label: str, reason: object) -> ArgumentError:
    return ArgumentError(f"{label} is damaged or cut short ({reason}). Save or download it again.")


def is_file(source: object) -> bool:
    return isinstance(source, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(source, "read")


@contextmanager
def opened(source: Any, max_bytes: int, *, local_files: bool) -> Iterator[File]:
    if isinstance(source, str) and source[:5].lower() == "data:":
        yield _in_memory("The data URL", _url_data(source, max_bytes), max_bytes)
    elif isinstance(source, str | os.PathLike):
        path = _path(source, local_files)
        label = repr(path if len(path) < 300 else f"{path[:60]}...")
        with _open_regular(label, os.path.expanduser(path), max_bytes) as stream:
            yield File(label, stream)
    elif hasattr(source, "read"):
        yield _in_memory("The file", _contents(source, max_bytes), max_bytes)
    else:
        yield _in_memory("The file", bytes(source), max_bytes)


def rereadable(source: Any, max_bytes: int) -> object:
    """A stream that can't seek gives its bytes only once. Any other source is returned as it is."""
    if hasattr(source, "read") and not getattr(source, "closed", False) and not getattr(source, "seekable", bool)():
        return _contents(source, max_bytes)
    return source


def _check_size(label: str, size: int, max_bytes: int) -> None:
    if size == 0:
        raise ArgumentError(f"{label} is empty. Save or download it again.")
    if size > max_bytes:
        raise ArgumentError(f"{label} is larger than the limit of {max_bytes >> 20:,} MiB. Make a smaller one.")


def _in_memory(label: str, data: bytes, max_bytes: int) -> File:
    _check_size(label, len(data), max_bytes)
    return File(label, io.BytesIO(data))


def _contents(stream: Any, max_bytes: int) -> bytes:
    """From the start if it can seek, since a conversation's files are read again at each turn."""
    pieces, size = [], 0
    try:
        if getattr(stream, "seekable", bool)():
            stream.seek(0)
        while size <= max_bytes and (piece := stream.read(1 << 20)):
            pieces.append(piece)
            size += len(piece)
        return b"".join(pieces)
    except (OSError, ValueError, TypeError) as error:
        raise ArgumentError(f"The file object can't be read ({error}). It must be open, in binary mode.") from None


def _url_data(url: str, max_bytes: int) -> bytes:
    _check_size("The data URL", len(url) // 2, max_bytes)
    header, _, body = url.partition(",")
    try:
        data = unquote_to_bytes(body)
        if not header.lower().rstrip().endswith(";base64"):
            return data
        # Encoders differ in their line breaks, alphabets and padding.
        data = data.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except ValueError as error:
        raise ArgumentError(f"The data URL is not valid base64 ({error}). Encode the file again.") from None


def _path(source: str | os.PathLike[Any], local_files: bool) -> str:
    path = os.fsdecode(source)
    is_text = isinstance(source, str)
    is_file_url = is_text and path[:5].lower() == "file:"
    if is_text and not is_file_url and (scheme := re.match(r"[a-zA-Z][\w+.-]{0,20}://", path)):
        raise ArgumentError(f"Trelliq doesn't fetch {scheme[0]} URLs. Download the file, and send it as a data URL.")
    if not local_files:
        raise ArgumentError("Local files may not be read here. Send the file as a data URL.")
    if not is_file_url:
        return path
    try:
        url = urlsplit(path)
    except ValueError:
        url = None
    if url is None or url.netloc not in ("", "localhost"):
        raise ArgumentError("A file URL can't name a host. Write it with three slashes, as in file:///home/a.png.")
    return os.fsdecode(unquote_to_bytes(os.fsencode(url.path)))


def _open_regular(label: str, path: str, max_bytes: int) -> BinaryIO:
    try:
        # Opening a pipe would wait, and opening a device can have effects.
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            _check_size(label, status.st_size, max_bytes)
            return open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb")
    except ArgumentError:
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ArgumentError(f"{label} can't be read: {reason}. Give the path of a file, or a data URL.") from None
    what = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
    raise ArgumentError(f"{label} is {what}, not a file. Give the path of a file.")
