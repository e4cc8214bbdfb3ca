"""Images in conversations: the fixture's reply, caching, the tower's memory, and the command."""

import asyncio
import base64
import contextlib
import io
import json
import re
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import trelliq
from support import assert_one_error, copy_model, edit_json, run_cli, run_python, user
from tiny_vision import ask, clip, image_part, picture, video_part

GREEDY = {"max_tokens": 4, "temperature": 0, "logprobs": True}


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.fixture
def qwen(fixtures):
    return fixtures / "qwen3_5"


@pytest.fixture
def own_qwen(qwen, tmp_path):
    return copy_model(qwen, tmp_path / "qwen")


@pytest.mark.parametrize("draft", ["off", "mtp"])
def test_matches_the_fixture(qwen, device, draft):
    expected = json.loads((qwen / "image.json").read_text())
    messages = ask(url_part(str(qwen / "image.png")), expected["question"])
    with trelliq.load(qwen, device, context=256, draft=draft, adaptive_drafts=False) as llm:
        reply = llm.chat(messages, max_tokens=len(expected["token_ids"]), temperature=0, logprobs=True)
    assert reply.prompt_tokens == expected["prompt_tokens"]
    assert reply.token_ids == expected["token_ids"]
    assert reply.logprobs == pytest.approx(expected["logprobs"], abs=0.01)
    assert (reply.accepted_drafts > 0) == (draft == "mtp")


def test_second_turn_runs_no_tower_and_another_image_reuses_nothing(qwen, device, tmp_path, monkeypatch):
    path = tmp_path / "photo.png"
    picture(320, 320).save(path)
    turn = ask("Look. " * 40, url_part(str(path)), "What is it?")
    with trelliq.load(qwen, device, context=1024, deterministic=True) as llm:
        assert not llm.stats().tower_loaded
        first = llm.chat(turn, **GREEDY)
        assert (llm.stats().tower_loaded, llm.stats().encoded_pictures, llm.stats().media_hits) == (True, 1, 0)

        with monkeypatch.context() as patch:
            patch.delattr("trelliq._media.images.decode")
            second = llm.chat([*turn, {"role": "assistant", "content": first.text}, *user("Why?")], **GREEDY)
        assert (llm.stats().encoded_pictures, llm.stats().media_hits) == (1, 1)
        assert second.cached_tokens >= first.prompt_tokens - 8

        # The same name and size, so the same ids: only the content differs.
        picture(320, 320, seed=1).save(path)
        other = llm.chat(turn, **GREEDY)
        assert llm.stats().encoded_pictures == 2
        prompt = llm.prompt(turn)
        assert other.cached_tokens <= prompt.token_ids.index(prompt.media[0].placeholder)
        assert other.logprobs != first.logprobs
    with trelliq.load(qwen, device, context=1024, deterministic=True) as fresh:
        assert fresh.chat(turn, **GREEDY).logprobs == other.logprobs


def test_every_form_of_part_and_source(seeing, tmp_path):
    image = picture(70, 90)
    path = tmp_path / "a b#é.png"
    image.save(path)
    data = path.read_bytes()
    text = base64.b64encode(data).decode()
    array = np.asarray(image)
    sources = [
        *(str(path), path, path.as_uri(), data, bytearray(data), io.BytesIO(data), image, Image.open(path)),
        f"data:image/png;base64,{base64.encodebytes(data).decode()}",
        f"DATA:image/jpeg;charset=utf-8;base64,{base64.urlsafe_b64encode(data).decode().rstrip('=')}",
        *(array, np.asfortranarray(array), array / 255, array.astype(np.uint16) * 257, array.astype(int)),
        torch.tensor(array).permute(2, 0, 1),
        seeing.encode_image(image),
    ]
    parts = [
        *map(url_part, sources),
        {"type": "image_url", "image_url": str(path)},
        {"type": "image_url", "image_url": {"url": str(path), "detail": "high"}},
        *({"type": "image", key: value} for key, value in [("image", image), ("url", path), ("path", path)]),
        {"type": "image", "base64": text, "image": None},
    ]
    runs = seeing.stats().encoded_pictures
    for part in parts:
        [media] = seeing.prompt(ask(part)).media
        assert np.array_equal(media.embeddings, sources[-1].embeddings)
    assert seeing.stats().encoded_pictures == runs


def test_every_way_of_asking_gives_one_answer(seeing):
    images = [picture(64, 96), picture(100, 64)]
    messages = [{"role": "system", "content": [image_part(images[0])]}, *ask("And", image_part(images[1]), "this?")]
    expected = seeing.chat(messages, **GREEDY)
    prompt = seeing.prompt(messages)
    ids, media = prompt.token_ids, prompt.media
    assert [(item.kind, item.grid, item.tokens) for item in media] == [("image", (1, 2, 3), 6), ("image", (1, 3, 2), 6)]
    text = re.sub(r"(<\|image_pad\|>)+", r"\1", seeing.tokenizer.decode(ids))

    async def asynchronously():
        pieces = [piece async for piece in seeing.astream(messages, **GREEDY)]
        return [await seeing.achat(messages, **GREEDY)], [await seeing.agenerate(ids, media=media, **GREEDY)], pieces

    for pieces in [
        list(seeing.stream(messages, **GREEDY)),
        list(seeing.stream(ids, media=media, **GREEDY)),
        list(seeing.stream(prompt, **GREEDY)),
        [seeing.generate(prompt, **GREEDY)],
        seeing.generate([prompt, "Hello"], **GREEDY)[:1],
        [seeing.generate(text, media=images, **GREEDY)],
        seeing.generate(["Hello", ids], media=[[], media], **GREEDY)[1:],
        *asyncio.run(asynchronously()),
    ]:
        assert [value for piece in pieces for value in piece.logprobs] == expected.logprobs

    last = seeing.logits(ids, media=media)[-1]
    assert last.argmax() == expected.token_ids[0]
    assert np.array_equal(seeing.cursor().logits(ids, media=media), last)
    assert np.array_equal(seeing.logits(prompt)[-1], last)
    assert np.array_equal(seeing.cursor().logits(prompt), last)
    assert not np.array_equal(seeing.logits(ids, media=media[::-1])[-1], last)


def test_embeddings_outlive_the_model_and_are_read_only(qwen):
    with trelliq.load(qwen, "cpu", context=64) as llm:
        embeddings = llm.encode_image(picture(64, 64)).embeddings
        copy = embeddings.copy()
    assert embeddings.shape == (4, 1, 256)
    assert np.array_equal(embeddings, copy)
    assert not embeddings.flags.writeable
    with pytest.raises(trelliq.Error, match="closed"):
        llm.encode_image(picture(64, 64))


@pytest.mark.parametrize("special", [True, False])
def test_typed_markers_stay_text(own_qwen, special):
    tokens = json.loads((own_qwen / "tokenizer.json").read_text())["added_tokens"]
    edit_json(own_qwen / "tokenizer.json", added_tokens=[token | {"special": special} for token in tokens])
    with trelliq.load(own_qwen, "cpu", context=256) as llm:
        typed = ["<|image_pad|> and <|video_pad|>", "<|image", "_pad|>"]
        prompt = llm.prompt(ask(typed[0], image_part(picture(64, 64)), *typed[1:]))
        assert (prompt.token_ids.count(5), prompt.token_ids.count(6)) == (4, 0)
        assert f"{typed[0]}<|vision_start|>" in (text := llm.tokenizer.decode(prompt.token_ids))
        assert "<|vision_end|><|image_pad|>" in text


def test_mistaken_prompts(seeing):
    image, video = seeing.encode_image(picture(64, 64)), seeing.encode_video(clip(2, 64, 64))
    with pytest.raises(TypeError, match="encode_image"):
        trelliq.Media()
    for call, words in [
        (lambda: seeing.generate("No marker", media=[image]), "0 of .* for 1 "),
        (lambda: seeing.generate("<|video_pad|>", media=[image]), "is an image"),
        (lambda: seeing.generate([5, 5], media=[image]), "placeholder"),
        (lambda: seeing.generate(["a", "b"], media=[image]), "a list for each"),
        (lambda: seeing.generate("<|image_pad|>", media=image), "media must be a list"),
        (lambda: seeing.chat(user("a"), media=[image]), "use image_url"),
        (lambda: seeing.chat(ask({"type": "image"})), r"\[0\] holds no image"),
        (lambda: seeing.chat(ask({"type": "input_audio"})), "input_audio"),
        (lambda: seeing.chat(ask(video_part(image))), "kind 'video'"),
        (lambda: seeing.encode_video(image), "kind 'video'"),
        (lambda: seeing.encode_image(video), "kind 'image'"),
        (lambda: seeing.chat(ask(video_part(video, fps=1))), "chosen already. Give fps"),
        (lambda: seeing.encode_video(video, max_frames=2), "chosen already. Give max_frames"),
        (lambda: seeing.chat(ask(video_part("a.mp4", nframes=4))), "'nframes'.*max_frames"),
        (lambda: seeing.chat(ask(url_part("a.png") | {"max_pixels": 9})), "'max_pixels'.*max_image_tokens"),
        (lambda: seeing.logits(trelliq.Prompt([5] * 4, [image]), media=[image]), "its own media"),
    ]:
        with pytest.raises(trelliq.ArgumentError, match=words):
            call()


def test_template_that_drops_a_picture(own_qwen):
    template = json.loads((own_qwen / "tokenizer_config.json").read_text())["chat_template"]
    (own_qwen / "chat_template.jinja").write_text(template.replace("in messages", "in messages[1:]"))
    with trelliq.load(own_qwen, "cpu", context=256) as llm, pytest.raises(trelliq.ArgumentError, match="wrote 0 of"):
        llm.chat([*ask(image_part(picture(64, 64))), *user("Hello")])


def test_cache_keeps_the_latest_used_within_its_bound(qwen):
    each = 4 * 256 * 4
    a, b, c = (picture(64, 64, seed) for seed in range(3))
    with trelliq.load(qwen, "cpu", context=256, media_cache_bytes=2 * each + 100) as llm:
        too_large = picture(128, 128)
        for image, runs in [(a, 1), (b, 1), (a, 0), (c, 1), (a, 0), (too_large, 1), (too_large, 1), (c, 0), (b, 1)]:
            before = llm.stats().encoded_pictures
            llm.encode_image(image)
            assert llm.stats().encoded_pictures - before == runs
            assert llm.stats().media_bytes in (each, 2 * each)


@pytest.mark.parametrize("form", ["pil", "array", "file", "pipe", "frames"])
def test_only_what_does_not_fit_the_cache_is_encoded_again(qwen, form):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    def part(image):
        file = io.BytesIO()
        image.save(file, "PNG")
        sources = {"pil": image, "array": np.asarray(image), "file": file, "pipe": Pipe(file.getvalue())}
        return video_part([image] * 2) if form == "frames" else image_part(sources[form])

    with trelliq.load(qwen, "cpu", context=256, media_cache_bytes=3 * 4 * 256 * 4) as llm:
        for runs in (4, 5, 6):
            llm.prompt(ask(*(part(picture(64, 64, seed)) for seed in range(4))))
            assert llm.stats().encoded_pictures == runs


def test_media_suit_only_the_same_tower(qwen, own_qwen):
    with trelliq.load(qwen, "cpu", context=64) as llm:
        prompt = llm.prompt(ask(image_part(picture(64, 64))))
        expected = llm.logits(prompt)
    with trelliq.load(own_qwen, "cpu", context=64) as llm:
        assert np.array_equal(llm.logits(prompt), expected)
    for path in own_qwen.glob("*.safetensors"):
        tensors = {name: -value if "merger.norm" in name else value.clone() for name, value in load_file(path).items()}
        path.unlink()
        save_file(tensors, path)
    with trelliq.load(own_qwen, "cpu", context=64) as llm:
        for call in (llm.logits, llm.generate, llm.cursor().logits):
            with pytest.raises(trelliq.ArgumentError, match="another model's vision tower"):
                call(prompt)


def test_few_pictures_are_decoded_at_once(seeing, qwen, monkeypatch):
    from trelliq._media import images

    meeting = threading.Barrier(5)

    def decode(file):
        with contextlib.suppress(threading.BrokenBarrierError):
            meeting.wait(0.3)
        return np.zeros((64, 64, 3), np.uint8)

    monkeypatch.setattr(images, "decode", decode)
    with ThreadPoolExecutor(5) as pool:
        assert len(list(pool.map(seeing.image_pixels, [qwen / "image.png"] * 5))) == 5
    assert meeting.broken


def test_file_is_encoded_again_once_it_is_evicted(qwen):
    with trelliq.load(qwen, "cpu", context=256, media_cache_bytes=0) as llm:
        first, second = (llm.encode_image(qwen / "image.png") for _ in range(2))
        assert (llm.stats().encoded_pictures, llm.stats().media_bytes) == (2, 0)
        assert np.array_equal(first.embeddings, second.embeddings)


def test_same_bytes_in_another_shape_are_another_image(seeing):
    array = np.asarray(picture(64, 128))
    assert [seeing.encode_image(a).grid for a in (array, array.reshape(128, 64, 3))] == [(1, 2, 4), (1, 4, 2)]


def test_threads_encode_each_image_once(qwen, device):
    images = [np.asarray(picture(256, 256, seed)) for seed in range(2)]
    with trelliq.load(qwen, device, context=256) as llm, ThreadPoolExecutor(8) as pool:
        media = list(pool.map(llm.encode_image, images * 4))
        assert (llm.stats().encoded_pictures, llm.stats().media_hits) == (2, 6)
    assert not np.array_equal(media[0].embeddings, media[1].embeddings)
    assert all(np.array_equal(item.embeddings, media[index % 2].embeddings) for index, item in enumerate(media))


def test_too_many_tokens_are_refused_before_the_tower(qwen):
    with trelliq.load(qwen, "cpu", context=128, max_image_tokens=256) as llm:
        with pytest.raises(trelliq.ContextError, match=r"\[0\]: The image needs 256 tokens.*128.*max_image_tokens"):
            llm.chat(ask(image_part(picture(512, 512))))
        with pytest.raises(trelliq.ContextError, match=r"video needs 200 tokens.*fps or max_frames"):
            llm.chat(ask(video_part(clip(1, 64, 64) * 400, fps=2)))
        assert not llm.stats().tower_loaded
        with pytest.raises(trelliq.ContextError, match=r"\[1\]: The image needs 100 tokens.*room for 28"):
            llm.chat(ask(*(image_part(picture(320, 320, seed)) for seed in range(3))))
        assert llm.stats().encoded_pictures == 1


def test_max_image_tokens_scales_pictures_down(qwen):
    for asked, in_force, grid in [(None, 256, (1, 10, 20)), (10**6, 256, (1, 10, 20)), (50, 50, (1, 5, 10))]:
        with trelliq.load(qwen, "cpu", context=512, max_image_tokens=asked) as llm:
            assert (llm.max_image_tokens, llm.encode_image(picture(320, 640)).grid) == (in_force, grid)


def test_default_picture_leaves_half_the_context(qwen):
    for options, in_force in [({"context": 200}, 100), ({"cache_tokens": 256}, 128), ({"context": 6}, 4)]:
        with trelliq.load(qwen, "cpu", **options) as llm:
            assert llm.max_image_tokens == in_force
            assert in_force * 0.8 < llm.encode_image(picture(600, 600)).tokens <= in_force


def test_models_that_take_only_text(qwen, plain_model):
    for folder, vision, words in [(plain_model, "auto", "takes only text"), (qwen, False, "vision off")]:
        with trelliq.load(folder, "cpu", context=64, vision=vision) as llm:
            assert (llm.info.takes_images, llm.info.takes_video, llm.max_image_tokens) == (False, False, 0)
            for part in (url_part("never-opened.png"), video_part("never-opened.mp4")):
                with pytest.raises(trelliq.ArgumentError, match=rf"messages\[0\]\['content'\]\[1\]: .*{words}"):
                    llm.chat(ask("See", part))
    with pytest.raises(trelliq.CheckpointError, match="takes only text"):
        trelliq.load(plain_model, "cpu", vision="on")


@pytest.mark.parametrize("option", [{"vision": "yes"}, {"max_image_tokens": 0}, {"media_cache_bytes": -1}])
def test_bad_load_options(qwen, option):
    with pytest.raises(trelliq.ArgumentError, match=next(iter(option))):
        trelliq.load(qwen, "cpu", **option)


LOAD_IN_LITTLE_MEMORY = """
import sys, trelliq
for options in [{}, {"max_image_tokens": 32768}, {"max_image_tokens": 32768, "vision": "on"}]:
    try:
        with trelliq.load(sys.argv[1], "cpu", threads=1, **options) as llm:
            print(llm.max_image_tokens, llm.draft, llm.info.no_images_reason)
    except trelliq.OutOfMemoryError as error:
        print(error)
"""


def test_tower_is_planned_within_the_memory(own_qwen):
    edit_json(own_qwen / "preprocessor_config.json", max_pixels=32768 * 32 * 32)

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (1280 << 20, 1280 << 20))

    done = run_python(LOAD_IN_LITTLE_MEMORY, own_qwen, preexec_fn=limit)
    scaled_down, left_out, refused = done.stdout.splitlines()
    assert int(scaled_down.split()[0]) in (1024, 2048, 4096, 8192, 16384)
    assert re.match("0 mtp The vision tower was left out.*vision on", left_out)
    assert "tower" in refused


SHORT_OF_MEMORY = """
import resource, sys, numpy, trelliq

def leave(mebibytes):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (mebibytes << 20), resource.RLIM_INFINITY))

image = numpy.zeros((64, 64, 3), numpy.uint8)
for spare in (8000, 450):
    leave(spare)
    with trelliq.load(sys.argv[1], "cpu", threads=1, context=32768, draft="off") as llm:
        print(llm.max_image_tokens)
leave(8000)
with trelliq.load(sys.argv[1], "cpu", threads=1, context=32768) as llm:
    llm.image_pixels(image)
    leave(16)
    try:
        llm.encode_image(image)
    except trelliq.OutOfMemoryError as error:
        print(error)
    leave(8000)
    print(llm.encode_image(image).tokens)
"""


def test_pictures_shrink_before_the_tower_goes_and_its_memory_may_be_taken(own_qwen):
    edit_json(own_qwen / "preprocessor_config.json", max_pixels=32768 * 32 * 32)
    roomy, tight, error, tokens = run_python(SHORT_OF_MEMORY, own_qwen).stdout.splitlines()
    assert 1024 <= int(tight) < int(roomy)
    assert re.match("The vision tower needs .* try again", error)
    assert tokens == "4"


def test_command(qwen, tmp_path, device):
    image, video = qwen / "image.png", tmp_path / "clip.gif"
    first, *rest = clip(8, 64, 64)
    first.save(video, save_all=True, append_images=rest, duration=500)
    with trelliq.load(qwen, device, context=256) as llm:
        parts = [image_part(image), video_part(video, max_frames=2), image_part(video)]
        expected = llm.chat(ask(*parts, "Well?"), max_tokens=8, temperature=0)
    options = ["--device", device, "--context", 256, "--max-tokens", 8, "--temperature", 0, "--max-frames", 2]
    done = run_cli("chat", qwen, "--image", image, "--video", video, "--image", video, "-p", "Well?", *options)
    assert done.stdout == expected.text + "\n"
    assert f"[{expected.prompt_tokens} prompt tokens" in done.stderr


def test_command_with_a_text_model(qwen, plain_model):
    assert_one_error(run_cli("chat", plain_model, "--image", qwen / "image.png", "-p", "a"), "takes only text")


def test_info(qwen, plain_model):
    assert "Vision" not in run_cli("info", plain_model).stdout
    assert re.search(r"Vision +images and video, through a tower of 1\.6 MiB", run_cli("info", qwen).stdout)
