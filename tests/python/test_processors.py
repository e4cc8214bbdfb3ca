"""Sizes, sampled frames and prompts against transformers' processors, and reading their configs."""

import contextlib
import functools
import json

import numpy as np
import pytest
import transformers
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image
from transformers.video_utils import VideoMetadata

import trelliq
from support import copy_model, edit_json
from tiny_vision import Reference, ask, clip, image_part, picture, video_part

QWENS = ["qwen2.5-vl", "qwen3-vl"]
FAMILIES = [*QWENS, "gemma3", "mistral3"]
# Many of these are halfway between two sizes.
SIDES = st.one_of(
    st.integers(1, 700), st.integers(1, 40).map(lambda n: 14 * n), st.integers(1, 40).map(lambda n: 16 * n)
)


@pytest.fixture(scope="module")
def loaded(vision_model):
    """Gives a family's model in Trelliq, and its processor in transformers."""
    with contextlib.ExitStack() as models:

        @functools.cache
        def load(family):
            folder, reference = vision_model(family)
            return models.enter_context(trelliq.load(folder, "cpu", context=2048, threads=1)), reference.processor

        yield load


@pytest.fixture
def changed(vision_model, tmp_path):
    """Loads a family with `processor_config.json` replaced by these files."""

    def load(family, vision="on", **files):
        folder = copy_model(vision_model(family)[0], tmp_path / str(len(list(tmp_path.iterdir()))))
        for path in folder.glob("*processor_config.json"):
            path.unlink()
        for name, config in files.items():
            edit_json(folder / f"{name}_config.json", **config)
        return trelliq.load(folder, "cpu", context=4096, vision=vision, threads=1), folder

    return load


def blank(*shape):
    return np.zeros((*shape, 3), np.uint8)


def their_size(processor, image):
    output = processor(text=[getattr(processor, "boi_token", processor.image_token)], images=[image])
    if "image_grid_thw" in output:
        return tuple(int(side) * processor.image_processor.patch_size for side in output["image_grid_thw"][0][1:])
    return tuple(output["pixel_values"][0].shape[-2:])


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=25)
@given(height=SIDES, width=SIDES)
def test_image_sizes(loaded, family, height, width):
    assume(max(height, width) <= 200 * min(height, width))
    llm, processor = loaded(family)
    assert llm.image_pixels(blank(height, width)).shape[2:] == their_size(processor, Image.new("RGB", (width, height)))


def their_video(video_processor, frames, source_fps, **options):
    """The numbers of the frames that it takes, and their size."""
    about = VideoMetadata(total_num_frames=len(frames), fps=source_fps, frames_indices=list(range(len(frames))))
    output = video_processor(videos=[frames], video_metadata=[about], return_metadata=True, **options)
    size = tuple(int(side) * video_processor.patch_size for side in output["video_grid_thw"][0][1:])
    return [int(index) for index in output["video_metadata"][0].frames_indices], size


@pytest.mark.parametrize("family", QWENS)
@settings(max_examples=30)
@given(
    count=st.integers(2, 250),
    source_fps=st.sampled_from([5, 12.5, 24, 25, 30000 / 1001, 30, 60]),
    fps=st.sampled_from([None, 0.5, 1, 2, 3.3, 7]),
)
def test_sampled_frames(loaded, family, count, source_fps, fps):
    llm, processor = loaded(family)
    videos = processor.video_processor
    frames = blank(count, 32, 32) + np.arange(count, dtype=np.uint8).reshape(-1, 1, 1, 1)
    expected, _ = their_video(videos, frames, source_fps, **{"fps": fps, "do_sample_frames": True} if fps else {})
    red = llm.video_pixels(frames, source_fps=source_fps, fps=fps)[:, 0, 0, 0]
    taken = ((red * videos.image_std[0] + videos.image_mean[0]) * 255).round()
    assert list(taken) == expected + expected[-1:] * (len(expected) % 2)


@pytest.mark.parametrize("family", QWENS)
@settings(max_examples=20)
@given(pairs=st.integers(1, 3), height=SIDES, width=SIDES)
def test_video_sizes(loaded, family, pairs, height, width):
    assume(max(height, width) <= 150 * min(height, width) and min(height, width) > 4)
    llm, processor = loaded(family)
    frames = blank(2 * pairs, height, width)
    _, size = their_video(processor.video_processor, frames, 2)
    assert llm.video_pixels(frames, source_fps=2).shape == (2 * pairs, 3, *size)


def without_outer_wrappers(ids):
    """transformers 5.17 leaves the template's start and end tokens around a video's frames. Later ones don't."""
    start, end, placeholders = 3, 4, (5, 6)
    return [
        token
        for before, token, after in zip([None, *ids], ids, [*ids[1:], None], strict=False)
        if not (token == start and after not in placeholders) and not (token == end and before not in placeholders)
    ]


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=10)
@given(data=st.data())
def test_prompt_ids(loaded, family, data):
    llm, processor = loaded(family)
    sides = st.sampled_from([30, 70, 100])
    parts = [st.sampled_from(["What is", " this?\n", "\n\n"]), st.builds(picture, sides, sides).map(image_part)]
    if family in QWENS:
        frames = st.builds(clip, st.sampled_from([2, 4, 6]), sides, sides)
        parts.append(frames.map(lambda frames: video_part(frames, source_fps=1.3)))
    turns = data.draw(st.lists(st.lists(st.one_of(parts), min_size=1, max_size=3), min_size=1, max_size=2))
    messages = [message for turn in turns for message in ask(*turn)]
    expected = Reference(None, processor).inputs(messages, source_fps=1.3)["input_ids"][0].tolist()
    if family == "qwen3-vl":
        expected = without_outer_wrappers(expected)
    assert llm.prompt(messages).token_ids == expected


QWEN3 = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
SMALL = {"shortest_edge": 2048, "longest_edge": 30000}
LARGE = {"shortest_edge": 90000, "longest_edge": 400000}


@pytest.mark.parametrize(
    "files",
    [
        {"preprocessor": QWEN3},
        {"preprocessor": QWEN3 | {"min_pixels": 2048, "max_pixels": 30000, "size": LARGE}},
        {"preprocessor": QWEN3 | {"size": SMALL, "do_normalize": False, "resample": 2}},
        {"preprocessor": QWEN3 | {"size": SMALL, "image_mean": 100, "image_std": 50, "do_rescale": False}},
        {"preprocessor": QWEN3 | {"size": SMALL}, "video_preprocessor": QWEN3 | {"size": LARGE, "fps": 6}},
        {"preprocessor": QWEN3, "video_preprocessor": QWEN3 | {"fps": None, "num_frames": 6, "size": SMALL}},
        {"preprocessor": QWEN3, "video_preprocessor": QWEN3 | {"max_pixels": 30000}},
        {"preprocessor": QWEN3, "video_preprocessor": QWEN3 | {"do_sample_frames": False, "size": SMALL}},
        {
            "processor": {"image_processor": QWEN3 | {"size": LARGE}, "video_processor": QWEN3 | {"max_frames": 2}},
            "preprocessor": QWEN3 | {"size": SMALL},
            "video_preprocessor": QWEN3 | {"size": SMALL},
        },
    ],
)
def test_configs_are_read_as_transformers_reads_them(changed, files):
    llm, folder = changed("qwen3-vl", **files)
    images = transformers.Qwen2VLImageProcessor.from_pretrained(folder)
    image = picture(150, 250)
    ours, theirs = llm.image_pixels(image), images(image, return_tensors="np")
    assert ours.shape[2:] == tuple(16 * theirs["image_grid_thw"][0][1:])
    assert ours[0, :, :16, :16] == pytest.approx(theirs["pixel_values"][0].reshape(3, 2, 16, 16)[:, 0], abs=1e-4)
    if "video_preprocessor" in files:
        frames = blank(16, 150, 250)
        taken, size = their_video(transformers.Qwen3VLVideoProcessor.from_pretrained(folder), frames, 12)
        assert llm.video_pixels(frames, source_fps=12).shape == (len(taken), 3, *size)


@pytest.mark.parametrize("family", QWENS)
def test_cap_on_each_frame(changed, vision_model, family):
    config = json.loads((vision_model(family)[0] / "processor_config.json").read_text())
    config["video_processor"] |= {"cap_pixels_per_frame": True, "max_video_tokens": 30}
    llm, folder = changed(family, processor=config)
    frames = blank(4, 300, 400)
    _, size = their_video(type(vision_model(family)[1].processor.video_processor).from_pretrained(folder), frames, 2)
    assert llm.video_pixels(frames, source_fps=2).shape[2:] == size
    assert size[0] * size[1] < 300 * 400 / 3


@pytest.mark.parametrize(
    ("family", "size", "white"),
    [
        ("qwen3-vl", (224, 320), 1),
        ("qwen2.5-vl", (112, 140), 1.9303),
        ("gemma3", (168, 168), 1),
        ("mistral3", (112, 168), 1.9303),
    ],
)
def test_family_defaults_without_any_config(changed, family, size, white):
    pixels = changed(family)[0].image_pixels(blank(100, 150) + 255)
    assert pixels.shape[2:] == size
    assert pixels[0, 0] == pytest.approx(white, abs=1e-3)


@pytest.mark.parametrize(
    ("family", "file", "key", "value"),
    [
        ("gemma3", "preprocessor", "do_pan_and_scan", True),
        ("gemma3", "preprocessor", "size", {"height": 224, "width": 224}),
        ("gemma3", "processor", "image_seq_length", 256),
        ("mistral3", "preprocessor", "do_center_crop", True),
        ("mistral3", "processor", "spatial_merge_size", 1),
        ("qwen3-vl", "preprocessor", "do_resize", False),
        ("qwen3-vl", "preprocessor", "resample", 1),
        ("qwen3-vl", "preprocessor", "patch_size", 14),
        ("qwen3-vl", "preprocessor", "image_std", [1, 0, 1]),
        ("qwen3-vl", "preprocessor", "max_pixels", "many"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changed, family, file, key, value):
    llm, folder = changed(family, "auto", **{file: {key: value}})
    assert len(llm.generate("Hello", max_tokens=1).token_ids) == 1
    with pytest.raises(trelliq.ArgumentError, match=f"{file}_config.json.*{key}"):
        llm.encode_image(blank(8, 8))
    with pytest.raises(trelliq.CheckpointError, match=key):
        trelliq.load(folder, "cpu", vision="on")


def test_models_that_take_images_but_no_video(changed):
    unlike_images = {"video_preprocessor": {"image_mean": [0.1] * 3}}
    for family, files, words in [("gemma3", {}, "no video"), ("qwen3-vl", unlike_images, "image_mean")]:
        llm, _ = changed(family, **files)
        assert (llm.info.takes_images, llm.info.takes_video) == (True, False)
        with pytest.raises(trelliq.ArgumentError, match=words):
            llm.encode_video("never-opened.mp4")


@pytest.mark.parametrize("family", [*QWENS, "mistral3"])
def test_no_shape_passes_max_image_tokens(vision_model, family):
    with trelliq.load(vision_model(family)[0], "cpu", context=256, max_image_tokens=7) as llm:
        for shape in [(1, 1), (1, 5000), (5000, 3), (90, 500), (600, 600)]:
            assert llm.encode_image(blank(*shape)).tokens <= 7
            assert not llm.info.takes_video or llm.encode_video([blank(*shape)] * 2).tokens <= 7
