"""Images as people have them, and those that must be refused."""

import io
import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import trelliq
from tiny_vision import ask, image_part, picture

# The model keeps this size, so a picture's bytes can be read back from its pixel values.
HEIGHT, WIDTH = 64, 96
PHOTO = picture(HEIGHT, WIDTH)
RGB = np.asarray(PHOTO)
GREY = RGB[..., 0]
ALPHA = np.tile(np.linspace(0, 255, WIDTH).astype(np.uint8), (HEIGHT, 1))
# Lossy formats keep large plain blocks, and no turn or flip maps these onto themselves.
BLOCKS = np.asarray(picture(2, 3)).repeat(32, axis=0).repeat(32, axis=1)


@pytest.fixture(scope="module")
def llm(fixtures):
    with trelliq.load(fixtures / "qwen3_5", "cpu", context=512) as loaded:
        yield loaded


def seen(llm, source):
    return ((llm.image_pixels(source)[0].transpose(1, 2, 0) + 1) * 127.5).round()


def saved(image, kind, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def png(width, height, depth, color_type, rows):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, depth, color_type, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")


def as_rgb(grey):
    return np.dstack([grey] * 3)


def over_white(rgb, alpha):
    share = alpha[..., None] / 255
    return rgb * share + 255 * (1 - share)


def files():
    """By name: a file, what it shows, and by how much that may be missed on average."""
    palette = PHOTO.quantize(16)
    indices = np.asarray(palette)
    colors = np.reshape(palette.getpalette(), (-1, 3))[indices]
    keyed = over_white(colors, 255 * (indices != 3))
    deep = GREY.astype(np.uint16) * 257
    ink = Image.frombytes("CMYK", (WIDTH, HEIGHT), np.dstack([255 - BLOCKS, np.zeros_like(GREY)]).tobytes())
    second = [picture(HEIGHT, WIDTH, seed=1)]
    return {
        "jpeg": (saved(BLOCKS, "JPEG", quality=95, progressive=True), BLOCKS, 2),
        "cmyk jpeg": (saved(ink, "JPEG", quality=95), BLOCKS, 2),
        "cmyk tiff": (saved(ink, "TIFF"), BLOCKS, 0),
        "palette": (saved(palette, "PNG"), colors, 0),
        "palette with a clear colour": (saved(palette, "PNG", transparency=3), keyed, 0),
        "palette with alphas": (
            saved(palette, "PNG", transparency=bytes(range(0, 256, 16))),
            over_white(colors, 16 * indices),
            0.5,
        ),
        "grey": (saved(GREY, "PNG"), as_rgb(GREY), 0),
        "one bit": (saved(GREY > 128, "PNG"), as_rgb(255 * (GREY > 128)), 0),
        "16-bit grey": (saved(deep, "PNG"), as_rgb(GREY), 0),
        "dark 16-bit grey": (saved(GREY.astype(np.uint16) // 2, "PNG"), 0 * RGB, 0),
        "16-bit grey with a clear colour": (
            saved(deep, "PNG", transparency=int(deep[0, 0])),
            as_rgb(np.where(deep == deep[0, 0], 255, GREY)),
            0,
        ),
        "16-bit colour": (png(WIDTH, HEIGHT, 16, 2, (RGB.astype(int) * 257).astype(">u2")), RGB, 0),
        "16-bit pgm": (saved(deep, "PPM"), as_rgb(GREY), 0),
        "float tiff": (saved(GREY / np.float32(255), "TIFF"), as_rgb(GREY), 0),
        "transparent": (saved(np.dstack([RGB, ALPHA]), "PNG"), over_white(RGB, ALPHA), 0.5),
        "transparent grey": (saved(np.dstack([GREY, ALPHA]), "PNG"), over_white(as_rgb(GREY), ALPHA), 0.5),
        "webp": (saved(BLOCKS, "WEBP", quality=95), BLOCKS, 3),
        "transparent webp": (saved(np.dstack([RGB, ALPHA]), "WEBP", lossless=True), over_white(RGB, ALPHA), 0.5),
        "animated webp": (saved(RGB, "WEBP", lossless=True, save_all=True, append_images=second), RGB, 0),
        "animated gif": (saved(palette, "GIF", save_all=True, append_images=second), colors, 0),
        "transparent gif": (saved(palette, "GIF", transparency=3), keyed, 0),
        "avif": (saved(BLOCKS, "AVIF", quality=95, subsampling="4:4:4"), BLOCKS, 3),
        "bmp": (saved(RGB, "BMP"), RGB, 0),
    }


@pytest.mark.parametrize(("file", "shown", "slack"), [pytest.param(*case, id=name) for name, case in files().items()])
def test_file_shows_what_it_should(llm, file, shown, slack):
    for source in (file, Image.open(io.BytesIO(file))):
        assert np.abs(seen(llm, source) - shown).mean() <= slack


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation(llm, kind, monkeypatch):
    monkeypatch.setattr("trelliq._media.images._STRIP_PIXELS", 1000)
    turned = BLOCKS.transpose(1, 0, 2)
    stored = [BLOCKS, BLOCKS[:, ::-1], BLOCKS[::-1, ::-1], BLOCKS[::-1]]
    stored += [turned, turned[::-1], turned[::-1, ::-1], turned[:, ::-1]]
    for orientation, pixels in enumerate(stored, 1):
        exif = Image.Exif()
        exif[0x0112] = orientation
        file = saved(pixels, kind, exif=exif, **{"quality": 95} if kind != "TIFF" else {})
        for source in (file, Image.open(io.BytesIO(file))):
            assert np.abs(seen(llm, source) - BLOCKS).mean() < 3, orientation


def test_one_pixel(seeing):
    file = saved(Image.new("RGB", (1, 1), (200, 30, 90)), "PNG")
    assert np.array_equal(seen(seeing, file), np.full((64, 64, 3), (200, 30, 90)))
    assert len(seeing.chat(ask(image_part(file)), max_tokens=2, ignore_eos=True).token_ids) == 2


@pytest.mark.parametrize(("height", "width"), [(20000, 40), (40, 20000), (1, 9000), (7000, 33)])
def test_long_thin_screenshot_is_seen_from_end_to_end(seeing, height, width):
    ramp = np.linspace(0, 255, max(height, width))
    file = saved(np.broadcast_to(ramp[:, None] if height > width else ramp, (height, width)).astype(np.uint8), "PNG")
    line = seen(seeing, file)[..., 0].mean(axis=int(height > width))
    assert np.abs(line - np.linspace(0, 255, len(line))).max() < 2
    _, rows, columns = seeing.encode_image(file).grid
    assert min(rows, columns) == 1
    assert 100 < max(rows, columns) <= seeing.max_image_tokens


def refusal(llm, source, **options):
    with pytest.raises(trelliq.ArgumentError, match=r"^messages\[0\]\['content'\]\[1\]: ") as raised:
        llm.chat(ask("See", image_part(source)), **options)
    assert len(str(raised.value)) < 600
    return str(raised.value)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_truncated_file(llm, kind):
    file = saved(PHOTO, kind)
    for length in (20, len(file) // 2):
        assert "damaged or cut short" in refusal(llm, file[:length])


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, about damaged tags.
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_scrambled_files_are_read_or_refused(llm, kind):
    random = np.random.default_rng(0)
    refused = 0
    for _ in range(20):
        file = np.frombuffer(saved(picture(8, 8), kind), np.uint8).copy()
        file[random.integers(0, min(len(file), 200), 4)] = random.integers(0, 256, 4)
        try:
            assert np.isfinite(llm.image_pixels(file.tobytes())).all()
        except trelliq.ArgumentError:
            refused += 1
    assert refused > 0


@pytest.mark.filterwarnings("error")
def test_bombs_are_refused_from_their_headers(llm):
    gif = bytearray(saved(PHOTO, "GIF"))
    gif[6:10] = struct.pack("<HH", 60000, 60000)
    for file in (png(10000, 10000, 8, 2, []), png(100000, 100000, 1, 0, []), png(1, 10**6, 8, 0, []), gif):
        assert "too large" in refusal(llm, file)
    assert "89,478,485" in refusal(llm, np.broadcast_to(np.uint8(0), (20000, 20000, 3)))


def test_oversized_jpeg_is_decoded_smaller(llm, monkeypatch):
    monkeypatch.setattr("trelliq._media.images.MAX_PIXELS", 10000)
    large = BLOCKS.repeat(2, axis=0).repeat(2, axis=1)
    assert np.abs(seen(llm, saved(large, "JPEG", quality=95)) - BLOCKS).mean() < 2
    for file in (saved(large, "JPEG", progressive=True), saved(large, "PNG")):
        assert "too large" in refusal(llm, file)


def test_what_is_not_an_image(llm, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").touch()
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(257 << 20)
    for source, words in [
        (tmp_path, "is a folder"),
        (tmp_path / "pipe", "is a pipe"),
        (tmp_path / "empty", "is empty"),
        (tmp_path / "huge", "256 MiB"),
        (tmp_path / "absent.png", "absent.png' can't be read: No such file"),
        ("iVBORw0KGgo" * 1000, "can't be read"),
        ("a\0.png", "can't be read"),
        ("https://pictures.invalid/a.png", "doesn't fetch https:// URLs"),
        ("file://pictures.invalid/a.png", "can't name a host"),
        ("data:image/png;base64,not*base64", "not valid base64"),
        *((b"\0\0\0\x18ftyp" + brand + b"\0\0\0\0mif1heic", "a HEIC image") for brand in (b"mif1", b"heic", b"heix")),
        (b"<svg></svg>", "is not a JPEG"),
        (saved(PHOTO, "EPS"), "is not a JPEG"),
        (io.StringIO("text"), "binary mode"),
        (5, "must be a path"),
        (np.zeros((5, 5, 5)), "shape"),
        (np.zeros((0, 5, 3), np.uint8), "no pixels"),
        (RGB.astype(np.float32), "from 0 to 1"),
        (np.full((5, 5), np.nan), "from 0 to 1"),
    ]:
        assert words in refusal(llm, source)


def test_local_files_can_be_forbidden(llm, tmp_path):
    path = tmp_path / "private.png"
    PHOTO.save(path)
    llm.encode_image(path)
    for source in (path, str(path), path.as_uri(), tmp_path / "absent.png"):
        assert "Local files may not be read" in refusal(llm, source, local_files=False)
    for call in (
        lambda: llm.encode_image(path, local_files=False),
        lambda: llm.encode_video(path, local_files=False),
        lambda: llm.encode_video([path], local_files=False),
        lambda: llm.encode_video([PHOTO, path], local_files=False),
        lambda: llm.prompt(ask(image_part(path)), local_files=False),
        lambda: llm.generate("<|image_pad|>", media=[path], local_files=False),
    ):
        with pytest.raises(trelliq.ArgumentError, match="Local files may not be read"):
            call()
    assert llm.encode_image(path.read_bytes(), local_files=False).tokens == 6
