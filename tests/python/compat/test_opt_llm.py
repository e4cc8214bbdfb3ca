"""exllamav3_opt's OptimizedLLM."""

import asyncio
import functools
import io
import json
import os

import pytest
from PIL import Image

import trelliq
from exllamav3 import Model
from exllamav3_opt.integration import LLMConfig, OptimizedLLM
from fake_hub import REPO, FakeHub
from support import copy_model, edit_json, run_python, user

HELLO = user("Hello, how are you?")


def loaded(folder, device, **settings):
    llm = OptimizedLLM(LLMConfig(max_new_tokens=12, temperature=0, **settings))
    with pytest.MonkeyPatch.context() as patch:  # It has no argument for the device.
        patch.setattr(Model, "load", functools.partialmethod(Model.load, device=device))
        llm.load(folder)
    return llm


@pytest.fixture(scope="module")
def llm(fixtures, device):
    return loaded(fixtures / "qwen3_5", device)


@pytest.fixture(scope="module")
def endless(plain_model, device):
    """A model that takes long to reach its limit, as it has no end token."""
    llm = loaded(plain_model, device, cache_size=32768)
    llm.tokenizer.config.eos_token_id_list.clear()
    return llm


async def pieces_of(stream):
    return [piece async for piece in stream]


def png(size, colour):
    file = io.BytesIO()
    Image.new("RGBA", size, colour).save(file, "PNG")
    return file.getvalue()


def test_the_configs_defaults():
    assert list(vars(LLMConfig()).values()) == ["", "bpw3.0", 256, 2048, 0.8, 50, 0.95, 0.0]


def test_an_unloaded_model_says_so():
    llm = OptimizedLLM(LLMConfig())
    assert (llm.tokenizer, llm.vision_model, llm.process_image(b"")) == (None, None, None)
    with pytest.raises(RuntimeError, match="not loaded"):
        llm.build_prompt(HELLO)
    for call in (llm.generate([[1]]), pieces_of(llm.stream([[1]]))):
        with pytest.raises(RuntimeError, match="not loaded"):
            asyncio.run(call)
    with pytest.raises(ValueError, match="model_repo"):
        llm.download()


def test_generate_and_both_forms_of_stream_give_the_native_reply(llm, seeing):
    ids = llm.build_prompt(HELLO)
    assert ids.tolist() == [seeing.tokenizer.encode_chat(HELLO)]
    text = seeing.chat(HELLO, max_tokens=12, temperature=0).text

    async def awaited():
        return await pieces_of(await llm.stream(ids))

    async def together():
        return await asyncio.gather(llm.generate(ids, 0), llm.generate(ids, max_new_tokens=3))

    assert asyncio.run(llm.generate(ids)) == text != ""
    for pieces in (asyncio.run(awaited()), asyncio.run(pieces_of(llm.stream(ids)))):
        assert "".join(pieces) == text
        assert len(pieces) > 1
        assert all(pieces)
    assert asyncio.run(together()) == [text, seeing.chat(HELLO, max_tokens=3, temperature=0).text]


def test_the_configs_sampler_is_read_for_each_request(llm, monkeypatch):
    def replies():
        return {asyncio.run(llm.generate(llm.build_prompt(HELLO))) for _ in range(3)}

    greedy = replies()
    monkeypatch.setattr(llm._config, "temperature", 5.0)
    assert len(replies()) > 1
    for name, value in ("top_k", 1), ("top_p", 1e-6), ("min_p", 1.0):
        with monkeypatch.context() as patch:
            patch.setattr(llm._config, name, value)
            assert replies() == greedy


def test_every_end_token_stops_and_a_model_can_be_replaced(fixtures, device, seeing, tmp_path, plain_model):
    tokens = seeing.chat(HELLO, max_tokens=12, temperature=0).token_ids
    index = next(i for i in range(2, 12) if tokens[i] not in tokens[:i])
    folder = copy_model(fixtures / "qwen3_5", tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=[2, tokens[index]])
    llm = loaded(folder, device)
    assert asyncio.run(llm.generate(llm.build_prompt(HELLO))) == seeing.tokenizer.decode(tokens[:index])
    llm.load(plain_model, enable_prefix_cache=False)
    assert (llm.vision_model, llm.process_pil_images([Image.new("RGB", (64, 64))])) == (None, None)
    assert llm.tokenizer.config.directory == str(plain_model)


@pytest.mark.parametrize("way", ["generate", "waiting", "between pieces", "aclose", "break"])
def test_cancelling_stops_generating(endless, way):
    ids, engine = endless.build_prompt(HELLO), endless._generator.cache._running()
    kept = endless.stream(ids, 30000)

    async def consume():
        if way == "generate":
            await endless.generate(ids, 30000)
        async for _ in endless.stream(ids, 30000) if way == "break" else kept:
            if way == "between pieces":
                await asyncio.Event().wait()
            elif way == "aclose":
                await kept.aclose()
            elif way == "break":
                break

    async def main():
        start = engine.stats().steps
        task = asyncio.create_task(consume())
        while not task.done() and engine.stats().steps < start + 50:
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.001)
        assert task.cancel() or way in ("aclose", "break")
        await asyncio.wait([task])
        while engine.stats().running:
            await asyncio.sleep(0.001)
        return engine.stats().steps - start

    assert asyncio.run(main()) < 15000


def test_images_are_shrunk_and_all_of_them_reach_the_model(llm, seeing):
    assert llm.process_pil_images([]) is None
    wide = Image.new("RGB", (1024, 128), "red")
    embeddings, aliases = llm.process_pil_images([wide, Image.new("L", (64, 64), 30)])
    [clear], [alias] = llm.process_image(png((64, 96), (0, 0, 255, 255)))
    assert wide.size == (1024, 128)
    assert [item.text_alias for item in [*embeddings, clear]] == [*aliases, alias]

    shown = [Image.new("RGB", (512, 64), "red"), Image.new("L", (64, 64), 30), Image.new("RGB", (64, 96), "blue")]
    messages = user([*({"type": "image", "image": image} for image in shown), {"type": "text", "text": "Well?"}])
    native = seeing.chat(messages, max_tokens=12, temperature=0)
    ids = llm.build_prompt(user("".join([*aliases, alias, "Well?"])))
    assert ids.shape == (1, native.prompt_tokens)
    assert asyncio.run(llm.generate(ids, embeddings=[*embeddings, clear])) == native.text
    with pytest.raises(trelliq.ArgumentError, match="embeddings"):
        asyncio.run(llm.generate(ids))
    with pytest.raises(trelliq.ArgumentError):
        llm.process_image(b"no picture")


WITHOUT_TORCH = """
import asyncio, json, sys
import numpy as np
from PIL import Image
from exllamav3 import Cache, Config, Model, Tokenizer
from exllamav3.generator.sampler import GreedySampler
from exllamav3_opt import *

llm = OptimizedLLM(LLMConfig(model_repo=sys.argv[1], max_new_tokens=12, temperature=0), hf_token="made-up")
path = llm.download()
llm.load(path)
ids = llm.build_prompt([{"role": "user", "content": "Hello, how are you?"}])
assert isinstance(ids, np.ndarray)

async def stream():
    return "".join([piece async for piece in await llm.stream(ids)])

texts = [asyncio.run(llm.generate(ids)), asyncio.run(stream())]
embeddings, [alias] = llm.process_pil_images([Image.new("RGB", (64, 64), "red")])
seen = asyncio.run(llm.generate(llm.build_prompt([{"role": "user", "content": alias}]), embeddings=embeddings))

config = Config.from_directory(path)
model = Model.from_config(config)
cache, small = Cache(model, max_num_tokens=512), Cache(model, max_num_tokens=256, layer_type=CacheLayer_fp8)
model.load()
compile_components(model)
tokenizer, prefixes = Tokenizer.from_config(config), PrefixCache()
settings = dict(input_ids=ids, max_new_tokens=12, stop_conditions=config.eos_token_id_list)
texts.append(SlimGenerator(model, cache, tokenizer, prefixes).generate(sampler=GreedySampler(), **settings))
assert prefixes.get_cached_length(ids) == ids.shape[-1]
*_, last = SlimGenerator(model, small, tokenizer, use_fused_sampling=True, fused_top_k=5).stream_tokens("Hello")
assert last.eos
pool = TensorPool("cpu", 64, 100, 2)
pool.setup_pages(2)
assert pool.get_block_table(2).tolist() == [[0, 1]]
assert "torch" not in sys.modules
print(json.dumps([texts, seen]))
"""


def test_downloading_and_all_the_rest_without_torch(fixtures, seeing, tmp_path):
    hub = FakeHub()
    hub.branches = {"bpw3.0": {path.name: path.read_bytes() for path in (fixtures / "qwen3_5").iterdir()}}
    env = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING")) and "proxy" not in k.lower()}
    env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = run_python(WITHOUT_TORCH, REPO, env=env)
    hub.stop()
    assert done.returncode == 0, done.stderr
    picture = user([{"type": "image", "image": Image.new("RGB", (64, 64), "red")}])
    text, seen = (seeing.chat(messages, max_tokens=12, temperature=0).text for messages in (HELLO, picture))
    assert json.loads(done.stdout) == [[text] * 3, seen]
    assert "Bearer made-up" in hub.authorizations
