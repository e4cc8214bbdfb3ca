"""Videos from frames and from files."""

import asyncio
import io
import sys
import threading
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

import trelliq
from tiny_vision import ask, clip, video_part

STEP = 8  # Between the greys of numbered frames.


def numbered(count, height=64, width=96):
    return [np.full((height, width, 3), STEP * index, np.uint8) for index in range(count)]


def numbers(llm, source, **options):
    """Which of `numbered` frames the tower is given."""
    return [round((frame.mean() + 1) * 127.5 / STEP) for frame in llm.video_pixels(source, **options)]


@pytest.fixture(scope="module")
def llm(fixtures):
    with trelliq.load(fixtures / "qwen3_5", "cpu", context=1024) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def av():
    return pytest.importorskip("av")


def encoded(av, frames, container="mp4", codec="libx264", display=(), skip=0, shift=0, times=None, **options):
    """Ten frames a second, with a key frame every five. `skip` drops packets, and `shift` starts before time 0."""
    file = io.BytesIO()
    with av.open(file, "w", format=container, options=options) as output:
        stream = output.add_stream(codec, rate=10, options={"g": "5", "bf": "0", "sc_threshold": "0", "threads": "1"})
        stream.height, stream.width, _ = frames[0].shape
        if display:
            stream.set_display_rotation(*display)
        packets = []
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = times[index] if times else index - shift, Fraction(1, 10)
            packets += stream.encode(frame)
        output.mux([*packets, *stream.encode()][skip:])
    return file.getvalue()


def test_video_in_a_chat(seeing):
    """The fixture's template writes an image's marker for it."""
    messages = ask(video_part(clip(5, 64, 64), fps=1), "What happens?")
    prompt = seeing.prompt(messages)
    [video] = prompt.media
    assert (video.kind, video.grid, video.seconds) == ("video", (3, 2, 2), [0.5, 2.5, 4.0])
    frame = "<|vision_start|>" + 4 * "<|video_pad|>" + "<|vision_end|>"
    assert f"user\n<0.5 seconds>{frame}<2.5 seconds>{frame}<4.0 seconds>{frame}What" in seeing.tokenizer.decode(
        prompt.token_ids
    )
    first = seeing.chat(messages, max_tokens=4, temperature=0, logprobs=True)
    runs = seeing.stats().encoded_pictures
    again = seeing.chat(messages, max_tokens=4, temperature=0, logprobs=True)
    assert (seeing.stats().encoded_pictures, again.logprobs) == (runs, first.logprobs)
    assert again.cached_tokens >= first.prompt_tokens - 8
    assert seeing.encode_video(clip(5, 64, 64), fps=2).seconds == [0.25, 1.25, 2.0]


@pytest.mark.filterwarnings("error")
def test_choosing_frames(llm):
    frames = numbered(25)
    with pytest.warns(UserWarning, match="Only 4 of the video's 25 frames.*max_frames=25") as caught:
        assert numbers(llm, frames) == [0, 8, 16, 24]
    assert caught[0].filename == __file__
    assert numbers(llm, frames[:20], max_frames=20) == numbers(llm, frames[:20], max_frames=99) == list(range(20))
    assert numbers(llm, frames, max_frames=7) == [0, 4, 8, 12, 16, 20, 24, 24]
    assert numbers(llm, numbered(29), fps=25) == [*range(29), 28]
    assert numbers(llm, np.stack(frames), source_fps=7) == [0, 4, 8, 12, 16, 20, 24, 24]
    assert numbers(llm, frames, source_fps=Fraction(25, 2), fps=2.5) == [0, 6, 12, 18, 24, 24]
    assert numbers(llm, frames[:6], fps=1) == list(range(6))
    assert numbers(llm, frames, fps=1, max_frames=2) == [0, 24]
    assert numbers(llm, frames[3:4]) == [3, 3]
    assert numbers(llm, [frames[1], numbered(3, 50, 50)[2]]) == [1, 2]


def test_list_of_files_is_decoded_once(llm, tmp_path, monkeypatch):
    paths = [tmp_path / f"{index}.png" for index in range(4)]
    for path, frame in zip(paths, clip(4, 64, 64), strict=True):
        frame.save(path)
    first = llm.encode_video(paths)
    assert np.array_equal(first.embeddings, llm.encode_video(clip(4, 64, 64)).embeddings)
    assert not np.array_equal(first.embeddings, llm.encode_video(paths[::-1]).embeddings)
    monkeypatch.delattr("trelliq._media.images.decode")
    assert np.array_equal(first.embeddings, llm.encode_video(paths).embeddings)


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG"])
def test_animation(llm, kind):
    first, *rest = map(Image.fromarray, numbered(12))
    file = io.BytesIO()
    first.save(file, kind, save_all=True, append_images=rest, duration=250, lossless=True)
    assert numbers(llm, file) == [0, 2, 4, 7, 9, 11]
    assert llm.encode_video(file).seconds == [0.25, 1.375, 2.5]
    image = Image.open(file)
    image.seek(3)
    assert (numbers(llm, image), image.tell()) == ([0, 2, 4, 7, 9, 11], 3)


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG"])
def test_uneven_animation_is_sampled_by_time_and_decoded_once(llm, kind, monkeypatch):
    from trelliq._media.animations import Animation

    first, *rest = map(Image.fromarray, numbered(5))
    file = io.BytesIO()
    first.save(file, kind, save_all=True, append_images=rest, duration=[100, 100, 1300, 500, 1000], lossless=True)
    assert numbers(llm, Image.open(file)) == [0, 2, 2, 3, 4, 4]
    visited, at = [], Animation._at
    monkeypatch.setattr(Animation, "_at", lambda self, index: visited.append(index) or at(self, index))
    assert numbers(llm, file) == [0, 2, 2, 3, 4, 4]
    assert visited == [0, 2, 3, 4]
    assert llm.encode_video(file).seconds == [0.25, 1.25, 2.25]


def test_animation_with_too_many_pixels(llm):
    first, *rest = map(Image.fromarray, numbered(30, 2, 2) * 2)
    file = io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=rest)
    large = file.getvalue()[:6] + 2 * (9000).to_bytes(2, "little") + file.getvalue()[10:]
    with pytest.raises(trelliq.ArgumentError, match="too long: at its size the limit is 6 frames"):
        llm.encode_video(large)


def test_mistaken_videos(llm):
    frames = numbered(4)
    for part, words in [
        (video_part([]), "non-empty list"),
        (video_part(frames[0]), "four-dimensional"),
        (video_part([*frames, b"not an image"], fps=2), "Frame 4: The file is not a JPEG"),
        (video_part(frames, fps=0), "fps must be above 0"),
        (video_part(frames, source_fps=1e-30), "source_fps must be from"),
        ({"type": "video_url", "video_url": {"url": frames, "max_frames": 0}}, "max_frames"),
        ({"type": "video_url", "video_url": {"url": "rtsp://camera.invalid/a"}}, "doesn't fetch rtsp://"),
    ]:
        with pytest.raises(trelliq.ArgumentError, match=rf"messages\[0\]\['content'\]\[0\]: .*{words}"):
            llm.chat(ask(part))


def test_cancelling_a_task_stops_its_video(llm):
    reached, cancelled = threading.Event(), threading.Event()
    read = []

    class Frames(Sequence):
        def __len__(self):
            return 100

        def __getitem__(self, index):
            read.append(index)
            if index == 2:
                reached.set()
                cancelled.wait()
            return numbered(1)[0]

    async def cancel():
        task = asyncio.create_task(llm.achat(ask(video_part(Frames(), fps=2))))
        await asyncio.to_thread(reached.wait)  # So the loop isn't blocked.
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()

    runs = llm.stats().encoded_pictures
    asyncio.run(cancel())  # It waits for the thread.
    assert (max(read), llm.stats().encoded_pictures) == (2, runs)


def test_without_pyav(llm, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "trelliq._media.video_files", raising=False)
    with pytest.raises(trelliq.ArgumentError, match=r"need PyAV.*trelliq\[video\]"):
        llm.encode_video(b"\0\0\0\x18ftypmp42")


@pytest.mark.parametrize(
    ("container", "codec"),
    [("mp4", "libx264"), ("matroska", "libx264"), ("webm", "libvpx"), ("avi", "mpeg4"), ("mpegts", "libx264")],
)
def test_file(llm, av, container, codec, tmp_path):
    path = tmp_path / "misnamed.jpg"
    path.write_bytes(encoded(av, numbered(30), container, codec))
    assert numbers(llm, path) == [0, 6, 12, 17, 23, 29]
    assert llm.encode_video(path).seconds == pytest.approx([0.3, 1.45, 2.6])


def test_file_is_decoded_once(llm, av, monkeypatch):
    file = encoded(av, numbered(12))
    first = llm.encode_video(file)
    assert llm.encode_video(file, fps=5).grid != first.grid
    monkeypatch.delattr(av, "open")
    assert np.array_equal(llm.encode_video(file).embeddings, first.embeddings)


def test_rate_of_a_recording_comes_from_its_times(llm, av):
    assert numbers(llm, encoded(av, numbered(12), "webm", "libvpx", times=range(0, 60, 5))) == list(range(12))


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_uneven_recording_is_sampled_by_time(llm, av, container):
    """A second of movement, four of stillness, and another of movement."""
    file = encoded(av, numbered(20), container, times=[*range(10), *range(50, 60)])
    assert numbers(llm, file, fps=1) == [0, 9, 9, 9, 9, 17]
    assert llm.encode_video(file, fps=1).seconds == pytest.approx([0.6, 2.85, 5.1])


def test_trimmed_files(llm, av):
    """One hides its first frames with an edit list. The other starts between key frames."""
    assert numbers(llm, encoded(av, numbered(20), shift=7), fps=10)[:13] == list(range(7, 20))
    assert numbers(llm, encoded(av, numbered(11), "avi", skip=2), fps=10) == list(range(5, 11))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_rotation(llm, av, degrees, mirrored):
    upright = np.zeros((64, 96, 3), np.uint8)
    upright[:32, :32] = 255
    stored = np.ascontiguousarray(np.rot90(upright[:, ::-1] if mirrored else upright, -degrees // 90))
    pixels = llm.video_pixels(encoded(av, [stored] * 4, display=(degrees, mirrored)))
    assert np.abs(pixels - llm.video_pixels([upright] * 4)).mean() < 0.02


@pytest.mark.parametrize(
    ("container", "options"), [("mp4", {}), ("mp4", {"movflags": "frag_keyframe"}), ("matroska", {}), ("avi", {})]
)
def test_truncated_file(llm, av, container, options):
    file = encoded(av, list(map(np.asarray, clip(20, 64, 64))), container, **options)
    with pytest.raises(trelliq.ArgumentError, match="damaged or cut short"):
        llm.encode_video(file[: len(file) * 3 // 5])


@pytest.mark.parametrize("codec", ["libx264", "libvpx"])
def test_frames_that_are_too_large(llm, av, codec, monkeypatch):
    from trelliq._media import images, video_files

    monkeypatch.setattr(images, "MAX_PIXELS", 10000)
    monkeypatch.setitem(video_files._CODEC_OPTIONS, "max_pixels", "10000")
    with pytest.raises(trelliq.ArgumentError, match=r"too large.*10,000"):
        llm.encode_video(encoded(av, numbered(2, 128, 128), "matroska", codec))


def test_file_that_names_another_is_refused(llm, av, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "inner.ts").write_bytes(encoded(av, numbered(4), "mpegts"))
    playlists = {
        "list.ffconcat": "ffconcat version 1.0\nfile inner.ts\n",
        "list.m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\ninner.ts\n#EXT-X-ENDLIST\n",
    }
    for name, text in playlists.items():
        (tmp_path / name).write_text(text)
        with av.open(name) as followed:
            assert followed.streams.video
        with pytest.raises(trelliq.ArgumentError, match="is not an MP4"):
            llm.encode_video(name)
