"""exllamav3_opt's SlimGenerator and the objects around it, with torch imported."""

import threading

import pytest
import torch
from PIL import Image

import exllamav3_opt
import trelliq
from exllamav3 import Cache, Config, Generator, Model, Tokenizer
from exllamav3.generator.sampler import ComboSampler, DefaultSampler, GreedySampler
from exllamav3_opt.compile import compile_components, compile_lm_head, compile_vision_model
from exllamav3_opt.fp8_cache import CacheLayer_fp8
from exllamav3_opt.generator import SlimGenerator, StreamChunk
from exllamav3_opt.prefix_cache import PrefixCache
from exllamav3_opt.tensor_pool import TensorPool

PROMPT = "It is a truth universally acknowledged, that"
GREEDY = {"sampler": GreedySampler(), "max_new_tokens": 16}


def loaded(folder, device):
    config = Config.from_directory(folder)
    model = Model.from_config(config)
    model.load(device=device)
    yield model, Cache(model, max_num_tokens=1024), Tokenizer.from_config(config)
    model.unload()


@pytest.fixture(scope="module")
def parts(fixtures, device):
    yield from loaded(fixtures / "llama", device)


@pytest.fixture(scope="module")
def hybrid(fixtures, device):
    yield from loaded(fixtures / "qwen3_5", device)


@pytest.fixture
def slim(parts):
    return SlimGenerator(*parts)


@pytest.fixture(scope="module")
def expected(austen, parts):
    """The native reply to the prompt."""
    ids = parts[2].encode(PROMPT)[0].tolist()
    return austen.generate(ids, max_tokens=16, temperature=0, ignore_eos=True)


def forcing(token):
    return ComboSampler(temperature=0, logit_bias={token: 1000})


def test_the_root_has_the_public_names():
    names = ["CacheLayer_fp8", "LLMConfig", "OptimizedLLM", "PrefixCache", "SlimGenerator", "StreamChunk", "TensorPool"]
    assert [getattr(exllamav3_opt, name).__name__ for name in names] == names
    assert exllamav3_opt.compile_components is compile_components


def test_a_limit_gives_a_chunk_a_token_and_then_eos(slim, expected):
    *chunks, last = slim.stream_tokens(PROMPT, **GREEDY)
    assert [(chunk.token_id, chunk.eos) for chunk in chunks] == [(token, False) for token in expected.token_ids]
    assert "".join(chunk.text for chunk in chunks) == expected.text
    assert last == StreamChunk("", expected.token_ids[-1], True)
    assert list(slim.stream_tokens(PROMPT, max_new_tokens=0)) == [StreamChunk("", -1, True)]


def test_prompts_are_text_or_ids(slim, expected):
    ids = slim.tokenizer.encode(PROMPT)
    assert slim.generate("Ids win.", input_ids=ids, **GREEDY) == expected.text
    assert slim.generate(input_ids=ids.numpy(), **GREEDY) == expected.text
    with pytest.warns(UserWarning, match="completion_only"):
        assert slim.generate(input_ids=ids, completion_only=False, **GREEDY) == expected.text
    with pytest.raises(ValueError, match="input_ids"):
        slim.generate()
    with pytest.raises(TypeError, match="temperature"):
        slim.generate(PROMPT, temperature=0)
    with pytest.raises(trelliq.ContextError):
        slim.generate(input_ids=torch.ones((1, 1025), dtype=torch.long))


@pytest.mark.parametrize("flags", [{"add_bos": True}, {"encode_special_tokens": False}, {}])
def test_text_is_encoded_as_the_flags_say(parts, flags):
    slim = SlimGenerator(*parts, prefix_cache=PrefixCache())
    text = f"Hello{slim.tokenizer.eos_token} there"
    slim.generate(text, max_new_tokens=1, **flags)
    ids = slim.tokenizer.encode(text, **{"encode_special_tokens": True} | flags)
    assert slim.prefix_cache.get_cached_length(ids) == ids.shape[-1]


def test_a_stop_token_comes_after_the_text_that_was_held(slim, expected):
    index = next(i for i in range(3, 16) if expected.token_ids[i] not in expected.token_ids[:i])
    before, stop = slim.tokenizer.decode(expected.token_ids[:index]), expected.token_ids[index]
    *chunks, last = slim.stream_tokens(PROMPT, stop_conditions=[stop, before[-2:] + "\0"], **GREEDY)
    assert "".join(chunk.text for chunk in chunks) == before
    assert chunks[-1].text == before[-2:]
    assert not any(chunk.eos for chunk in chunks)
    assert last == StreamChunk("", stop, True)


def test_stop_strings_are_cut_and_the_earliest_wins(slim, expected):
    text = expected.text
    stops = [text[9:14], text[8:14]]
    chunks = list(slim.stream_tokens(PROMPT, stop_conditions=stops, **GREEDY))
    assert "".join(chunk.text for chunk in chunks) == text[: min(map(text.index, stops))]
    assert [chunk.eos for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    [only] = slim.stream_tokens(PROMPT, stop_conditions=[text[:5]], **GREEDY)
    assert (only.text, only.eos) == ("", True)
    *_, last = slim.stream_tokens(PROMPT, stop_conditions=[text[-3:] + "\0"], **GREEDY)
    assert last == StreamChunk(text[-3:], expected.token_ids[-1], True)


def test_the_end_token_stops_only_if_it_is_named(slim):
    eos, name = slim.tokenizer.eos_token_id, slim.tokenizer.eos_token
    engine = slim.cache._running()
    for stops, is_stopped in ([], False), ([eos], True), ([name], True):
        before = engine.stats().steps
        chunks = list(slim.stream_tokens(PROMPT, max_new_tokens=20, sampler=forcing(eos), stop_conditions=stops))
        assert chunks == [StreamChunk("", eos, True)]
        assert (engine.stats().steps - before < 10) == is_stopped


def test_a_character_that_is_split_between_tokens_arrives_whole(slim):
    first, second = slim.tokenizer.encode("ǅ")[0].tolist()
    # Once it has been drawn, the first byte's token gives way to the second's.
    sampler = ComboSampler(temperature=0, pres_p=500, logit_bias={first: 1200, second: 1000})
    chunks = list(slim.stream_tokens(PROMPT, max_new_tokens=2, sampler=sampler))
    assert chunks == [StreamChunk("ǅ", second, False), StreamChunk("", second, True)]


def test_seeds_and_the_default_sampler(slim):
    slim.generate(PROMPT, max_new_tokens=1)  # A GPU rounds a cached prompt differently.
    first = slim.generate(PROMPT, max_new_tokens=24, seed=1)
    assert slim.generate(PROMPT, max_new_tokens=24, seed=1, sampler=DefaultSampler()) == first
    assert slim.generate(PROMPT, max_new_tokens=24, seed=2) != first


def test_fused_sampling_replaces_the_sampler(parts, slim, expected):
    def fused(**settings):
        generator = SlimGenerator(*parts, use_fused_sampling=True, **settings)
        return generator.generate(PROMPT, max_new_tokens=16, seed=3, sampler=forcing(5))

    assert fused(fused_temperature=0) == fused(fused_top_k=1) == expected.text
    plain = slim.generate(PROMPT, max_new_tokens=16, seed=3, sampler=ComboSampler(temperature=1.5, top_k=20))
    assert fused(fused_temperature=1.5, fused_top_k=20) == plain != expected.text


def test_switches_for_speed_change_nothing(parts, expected):
    model = parts[0]
    assert [compile_components(model), compile_lm_head(model), compile_vision_model(model)] == [None] * 3
    slim = SlimGenerator(*parts, compile_lm_head=True, use_fused_norm=False)
    assert slim.generate(PROMPT, **GREEDY) == expected.text


@pytest.mark.parametrize("way", ["flag", "reset", "clear"])
def test_a_cancelled_reply_ends_with_eos_and_no_more_text(slim, expected, way):
    flag = threading.Event()
    chunks = slim.stream_tokens(PROMPT, max_new_tokens=900, sampler=GreedySampler(), cancel_flag=flag)
    first = next(chunks)
    assert slim.generate(PROMPT, **GREEDY) == expected.text  # Meanwhile, the other reply runs ahead.
    {"flag": flag.set, "reset": slim.reset, "clear": slim.cache.clear}[way]()
    assert list(chunks) == [StreamChunk("", first.token_id, True)]
    flag.set()
    assert slim.generate(PROMPT, cancel_flag=flag) == ""


def test_an_abandoned_reply_stops(slim, expected):
    for _ in slim.stream_tokens(PROMPT, max_new_tokens=1000):
        break
    assert slim.generate(PROMPT, **GREEDY) == expected.text
    assert slim.cache._running().stats().running == 0


def test_an_fp8_cache_is_the_engines(fixtures, device, parts):
    model, _, tokenizer = parts
    slim = SlimGenerator(model, Cache(model, max_num_tokens=256, layer_type=CacheLayer_fp8), tokenizer)
    with trelliq.load(fixtures / "llama", device, context=256, cache="fp8") as llm:
        native = llm.generate(tokenizer.encode(PROMPT)[0], max_tokens=16, temperature=0, ignore_eos=True)
    assert slim.generate(PROMPT, **GREEDY) == native.text
    assert slim.cache._settings.type == "fp8"


def test_a_prefix_cache_takes_each_prompt_that_it_misses(parts):
    prefixes = PrefixCache()
    slim = SlimGenerator(*parts, prefix_cache=prefixes)
    assert (prefixes.is_captured, prefixes.get_cached_length(torch.tensor([[5]]))) == (False, 0)

    def lengths_after(ids):
        slim.generate(input_ids=torch.tensor([ids]), max_new_tokens=1)
        return [prefixes.get_cached_length(torch.tensor([other])) for other in ([5, 6], [5, 6, 7, 8], [5, 9])]

    assert lengths_after([5, 6, 7]) == lengths_after([5, 6, 7, 8]) == [2, 3, 0]
    assert lengths_after([5, 9]) == [0, 0, 2]
    assert prefixes.is_captured
    prefixes.invalidate()
    assert not prefixes.is_captured
    assert prefixes.restore_recurrent_states({0: object()}) is None  # There is nothing to restore.


def test_a_captured_prefix_is_held_and_restored_with_its_state(hybrid):
    model, cache, tokenizer = hybrid
    generator, prefixes = Generator(model, cache, tokenizer), PrefixCache()
    text = PROMPT * 5
    ids = tokenizer.encode(text)

    def reply():
        completion, last = generator.generate(text, return_last_results=True, **GREEDY)
        cache.clear()
        return completion, last["cached_tokens"]

    fresh, cached = reply()
    assert cached == 0
    prefixes.capture(ids, cache, 30)
    assert prefixes.get_cached_length(ids) == 30
    assert reply() == (fresh, 30)
    prefixes.restore_to_cache(cache)
    prefixes.restore_recurrent_states(None)
    assert reply() == (fresh, 30)
    with pytest.raises(trelliq.ArgumentError, match="recurrent_states"):
        prefixes.restore_recurrent_states({0: object()})


def test_an_image_and_a_list_of_frames(hybrid, seeing):
    model, cache, tokenizer = hybrid
    slim = SlimGenerator(model, cache, tokenizer, prefix_cache=PrefixCache())
    tower = Model.from_config(model.config, component="vision")
    tower.load()
    frames = [Image.new("RGB", (96, 64), colour) for colour in ("red", "blue")]
    single = [tower.get_image_embeddings(tokenizer, frames[0])]
    for embeddings in (single, tower.get_image_embeddings(tokenizer, frames)):
        aliases = "".join(item.text_alias for item in embeddings)
        prompt = f"<|im_start|>user\n{aliases}What is it?<|im_end|>\n<|im_start|>assistant\n"
        content = [{"type": "image", "image": frame} for frame in frames[: len(embeddings)]]
        messages = [{"role": "user", "content": [*content, {"type": "text", "text": "What is it?"}]}]
        native = seeing.chat(messages, max_tokens=16, temperature=0, ignore_eos=True)
        assert slim.generate(prompt, embeddings=embeddings, **GREEDY) == native.text
        slim.prefix_cache.restore_to_cache(cache)


def test_a_tensor_pool_holds_what_it_is_given():
    pool = TensorPool(torch.device("cpu"), hidden_size=64, vocab_size=100, max_pages=4)
    pool.setup_pages(4)
    pool.setup_pages(3)
    pool.set_cache_seqlen(7)
    pool.set_input_id(9)
    assert (pool.get_block_table(2).tolist(), pool.get_block_table(4).tolist()) == ([[0, 1]], [[0, 1, 2, 0]])
    assert (pool.cache_seqlens.tolist(), pool.input_ids.tolist()) == ([7], [[9]])
    assert torch.equal(pool.get_prefill_ids(torch.tensor([[1, 2]])), torch.tensor([[1, 2]]))
    with pytest.raises(ValueError, match="num_pages"):
        pool.setup_pages(5)
