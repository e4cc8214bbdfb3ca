"""Images in any form, as upright RGB bytes."""

import importlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from trelliq import _checks, _core
from trelliq._errors import ArgumentError, Error
from trelliq._media import files
from trelliq._media.files import File

Rgb: TypeAlias = NDArray[np.uint8]
"""[height, width, 3], contiguous."""

MAX_FILE_BYTES = 256 << 20
MAX_PIXELS = 89_478_485  # Pillow's own threshold, so it has nothing to warn of.
_MAX_JPEG_PIXELS = 2**28  # Above MAX_PIXELS, one is decoded at half its size.
_STRIP_PIXELS = 2**20
_HEIF_BRANDS = (b"mif1", b"msf1", b"heic", b"heix", b"hevc", b"hevx", b"heim", b"heis")

# Pillow has many more, some of which run other programs.
_PLUGINS = {
    "JPEG": "Jpeg",
    "PNG": "Png",
    "WEBP": "WebP",
    "GIF": "Gif",
    "BMP": "Bmp",
    "TIFF": "Tiff",
    "AVIF": "Avif",
    "PPM": "Ppm",
}
for _plugin in _PLUGINS.values():
    importlib.import_module(f"PIL.{_plugin}ImagePlugin")

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_CHANNELS = (1, 3, 4)
# An image that a caller opened reads its file on first use, and several threads may have been given it.
loading = threading.Lock()


def read(source: object, *, local_files: bool) -> Rgb:
    if files.is_file(source):
        with files.opened(source, MAX_FILE_BYTES, local_files=local_files) as file:
            return decode(file)
    if isinstance(source, Image.Image):
        check_size("The image", *source.size)
        try:
            with loading:
                source.load()
            return upright_rgb(source)
        except MemoryError:
            raise
        except Exception as error:  # Decoders raise all kinds.
            raise ArgumentError(f"The PIL image can't be read ({error}). Its file may be damaged or closed.") from None
    if is_array(source):
        return _from_array(as_array(source))
    raise _checks.invalid("An image", "a path, a data URL, bytes, a PIL image or an array", source)


def decode(file: File) -> Rgb:
    image = identify(file)
    if image is None:
        raise ArgumentError(
            f"{file.label} is not a JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or PNM image. Convert it to one of those."
        )
    with decoding(file.label):
        return upright_rgb(image)


def identify(file: File) -> Image.Image | None:
    """Reads only the header. Image.open would take a damaged file for one of an unknown kind."""
    start = file.rewound().read(64)
    # AVIF files share the general brands, and list their own after them.
    if start[4:8] == b"ftyp" and start[8:12] in _HEIF_BRANDS and b"avif" not in start and b"avis" not in start:
        raise ArgumentError(f"{file.label} is a HEIC image, which Trelliq can't decode. Convert it to JPEG.")
    for name in _PLUGINS:
        factory, accepts = Image.OPEN[name]
        if accepts is not None and accepts(start[:16]) is True:
            with decoding(file.label):
                image = factory(file.rewound(), "")
            # A progressive one would take the memory of its whole size all the same.
            if MAX_PIXELS < image.width * image.height <= _MAX_JPEG_PIXELS and "progressive" not in image.info:
                image.draft(None, (image.width // 2, image.height // 2))  # It does nothing to other formats.
            check_size(file.label, *image.size)
            return image
    return None


def check_size(label: str, width: int, height: int) -> None:
    if width * height == 0:
        raise ArgumentError(f"{label} has no pixels.")
    if width * height > MAX_PIXELS or max(width, height) > _core.MAX_IMAGE_SIDE:
        raise ArgumentError(
            f"{label} is too large: {width:,} x {height:,} pixels, and the limit is {MAX_PIXELS:,} in all and "
            f"{_core.MAX_IMAGE_SIDE:,} on a side. Scale it down."
        )


@contextmanager
def decoding(label: str) -> Iterator[None]:
    """Reports a decoder's failure as the file's."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise ArgumentError(f"{label} is too large: the limit is {MAX_PIXELS:,} pixels. Scale it down.") from None
    except Exception as error:  # Decoders raise all kinds.
        raise files.damaged(label, getattr(error, "strerror", None) or error) from None


def upright_rgb(image: Image.Image) -> Rgb:
    """Works in strips, since each step makes a copy."""
    image.load()
    orientation = 1
    with suppress(Exception):  # Damaged metadata needn't spoil a picture.
        if (stated := image.getexif().get(ExifTags.Base.Orientation)) in _UPRIGHT:
            orientation = int(stated)
    width, height = image.size
    sideways = orientation >= 5
    rgb = np.empty((width, height, 3) if sideways else (height, width, 3), np.uint8)
    white = _deep_white(image)
    rows = max(_STRIP_PIXELS // width, 1)
    for top in range(0, height, rows):
        bottom = min(top + rows, height)
        strip = image.crop((0, top, width, bottom))
        strip = _over_white(strip if white is None else _eight_bit(strip, white))
        if orientation in _UPRIGHT:
            strip = strip.transpose(_UPRIGHT[orientation])
        place = slice(height - bottom, height - top) if orientation in (3, 4, 6, 7) else slice(top, bottom)
        rgb[(slice(None), place) if sideways else place] = np.asarray(strip)
    return rgb


def _deep_white(image: Image.Image) -> int | None:
    """The value of white in a grey image of more than 8 bits; None for any other."""
    if not image.mode.startswith(("I", "F")):
        return None
    # These modes don't state their range, but for 16 bits, which some files also load as "I".
    if image.mode == "F":
        return 1 if np.nanmax(np.asarray(image)) <= 1 else 255
    return 255 if image.mode == "I" and image.format != "PPM" and np.asarray(image).max() <= 255 else 65535


def _eight_bit(image: Image.Image, white: int) -> Image.Image:
    """Pillow's own conversion clips deep greys."""
    values = np.asarray(image)
    grey = _scaled(values, white)
    if isinstance(transparent := image.info.get("transparency"), int):
        grey[values == transparent] = 255
    return Image.fromarray(grey)


def _over_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    if image.mode == "La":
        image = image.convert("LA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _scaled(values: NDArray[Any], white: int) -> NDArray[np.uint8]:
    scaled = np.nan_to_num(values.astype(np.float32) * np.float32(255 / white), copy=False)
    return np.asarray(scaled.clip(0, 255).round(), np.uint8)


def is_array(source: object) -> bool:
    return hasattr(source, "__array__")


def as_array(source: object) -> NDArray[Any]:
    try:
        return np.asarray(source)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"The tensor can't be read as a NumPy array: {error}") from None


def _from_array(array: NDArray[Any]) -> Rgb:
    if array.ndim == 3 and array.shape[2] not in _CHANNELS and array.shape[0] in _CHANNELS:
        array = array.transpose(1, 2, 0)
    if array.ndim != 2 and (array.ndim != 3 or array.shape[2] not in _CHANNELS):
        raise _checks.invalid("An image's shape", "[height, width], with any 1, 3 or 4 channels", list(array.shape))
    check_size("The image", array.shape[1], array.shape[0])
    if array.dtype != np.uint8:
        white = 1 if array.dtype.kind in "fb" else 65535 if array.dtype.name == "uint16" else 255
        slack = 0.001 if array.dtype.kind == "f" else 0
        if array.dtype.kind not in "fbiu" or not -slack <= array.min() <= array.max() <= white + slack:
            raise ArgumentError(f"An image of {array.dtype} must hold numbers from 0 to {white}. Convert it to uint8.")
        array = _scaled(array, white)
    if array.shape[2:] == (3,):
        return np.ascontiguousarray(array)
    return upright_rgb(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))
