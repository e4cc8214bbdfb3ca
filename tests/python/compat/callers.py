"""Two programs that use `exllamav3` in the ways of text-generation-webui and TabbyAPI. Neither imports torch."""

import asyncio
import queue
import sys
import threading

import numpy as np

import trelliq
from exllamav3 import AsyncGenerator, AsyncJob, Cache, Config, Filter, Generator, LLGuidanceFilter, Model, Tokenizer
from exllamav3.cache import CacheLayer_quant
from exllamav3.generator import Job
from exllamav3.generator import sampler as steps
from exllamav3.tokenizer.mm_embedding import FIRST_MM_EMBEDDING_INDEX, global_allocator

PROMPT = "It is a truth universally acknowledged, that"
HUNG = 60  # Seconds.


def library():
    return sys.modules.get("torch", np)


def tokens_of(events):
    arrays = [event["token_ids"] for event in events if "token_ids" in event]
    assert all(type(array) is type(library().zeros(1)) for array in arrays)
    return [token for array in arrays for token in array[0].tolist()]


def text_of(events):
    return "".join(event.get("text", "") for event in events)


class Bias(Filter):
    """Makes its mask once."""

    def __init__(self, tokenizer, biases):
        super().__init__(tokenizer=tokenizer, trigger_token=None, prefix_str=None, eos_after_completed=False)
        self.biases, self.mask = biases, None

    def reset(self):
        pass

    def accept_token(self, token):
        pass

    def is_completed(self):
        return False

    def use_background_worker(self):
        return False

    def get_next_logit_mask(self):
        if self.mask is None:
            self.mask = library().zeros((1, self.vocab_size), dtype=self.logits_dtype)
            for token, bias in self.biases.items():
                self.mask[0, token] = bias
        return self.mask


class WebUi:
    """One thread iterates under a lock, and hands the events to those that wait for replies."""

    def __init__(self, folder, device, k_bits, v_bits):
        global_allocator.next_token_index = FIRST_MM_EMBEDDING_INDEX
        self.config = Config.from_directory(str(folder))
        self.model = Model.from_config(self.config)
        self.cache = Cache(self.model, max_num_tokens=1024, layer_type=CacheLayer_quant, k_bits=k_bits, v_bits=v_bits)
        try:
            self.vision = Model.from_config(self.config, component="vision")
            self.vision.load(device=device)
        except trelliq.CheckpointError:
            self.vision = None
        self.model.load(device=device)
        self.tokenizer = Tokenizer.from_config(self.config)
        self.generator = Generator(
            model=self.model,
            cache=self.cache,
            tokenizer=self.tokenizer,
            draft_model=None,
            draft_cache=None,
            num_draft_tokens=0,
        )
        self.lock, self.readers, self.wanted = threading.Lock(), {}, threading.Event()
        self.open = True
        self.thread = threading.Thread(target=self.pump, daemon=True)
        self.thread.start()

    def pump(self):
        while self.open and self.wanted.wait():
            with self.lock:
                for event in self.generator.iterate():
                    self.readers[event["job"]].put(event)  # A cancelled job has no reader, and must have no event.
                if self.generator.num_remaining_jobs() == 0 and self.open:
                    self.wanted.clear()

    def stream(self, prompt, length, images=(), greedy=False, biases=None):
        """Yields the events before the eos event, and nothing of that."""
        embeddings = [self.vision.get_image_embeddings(tokenizer=self.tokenizer, image=image) for image in images]
        prompt = "".join(item.text_alias for item in embeddings) + prompt
        ids = self.tokenizer.encode(prompt, add_bos=False, encode_special_tokens=True, embeddings=embeddings)
        order = ["SS_RepP", "SS_PresFreqP", "SS_TopK", "SS_TopP", "SS_MinP", "SS_Temperature"]
        stack = [steps.SS_Temperature(0.7), steps.SS_MinP(0.02), steps.SS_TopP(0.9), steps.SS_TopK(20)]
        stack += [steps.SS_PresFreqP(0.1, 0.1, 10**8, 0), steps.SS_RepP(1.1, 10**8, 0)]
        stack.sort(key=lambda step: order.index(step.__class__.__name__))
        job = Job(
            input_ids=ids[:, -(self.cache.max_num_tokens - length) :],
            max_new_tokens=length,
            decode_special_tokens=False,
            embeddings=embeddings or None,
            sampler=steps.CustomSampler([steps.SS_Argmax()] if greedy else [*stack, steps.SS_Sample()]),
            seed=1,
            stop_conditions=None,
            filters=[Bias(self.tokenizer, biases)] if biases else None,
            return_top_tokens=0,
            return_probs=False,
        )
        with self.lock:
            reader = self.readers[job] = queue.Queue()
            self.generator.enqueue(job)
            self.wanted.set()
        try:
            while not (event := reader.get(timeout=HUNG))["eos"]:
                yield event
            assert text_of([event]) == ""
        finally:
            with self.lock:
                self.generator.cancel(job)
                del self.readers[job]

    def unload(self):
        with self.lock:
            self.open = False
            self.wanted.set()
        self.thread.join(HUNG)
        if self.vision is not None:
            self.vision.unload()
        self.model.unload()


def webui_session(fixtures, device):
    from PIL import Image

    ui = WebUi(f"{fixtures}/llama", device, 4, 4)
    assert ui.vision is None
    first = list(ui.stream(PROMPT, 12))
    assert len(tokens_of(first)) == 12
    assert ui.tokenizer.decode(tokens_of(first)).strip() == text_of(first).strip()
    ids = ui.tokenizer.encode(PROMPT)
    logits = ui.model.forward(input_ids=ids, params={"attn_mode": "flash_attn_nc"})
    assert type(ids) is type(logits) is type(library().zeros(1))
    assert (ids.dtype, logits.shape[:2]) == (library().int64, ids.shape)
    abandoned = ui.stream("Another conversation", 1000)
    assert next(event for event in abandoned if "text" in event)
    abandoned.close()
    assert (
        text_of(ui.stream(PROMPT, 12, biases={300: 100, 2: -np.inf})) == ui.tokenizer.get_id_to_piece_list()[300] * 12
    )
    assert len(tokens_of(list(ui.stream(PROMPT * 100, 20)))) == 20
    ui.unload()

    ui = WebUi(f"{fixtures}/qwen3_5", device, 4, 8)
    picture = Image.open(f"{fixtures}/qwen3_5/image.png")
    seen = tokens_of(list(ui.stream(PROMPT, 6, [picture], greedy=True)))
    ui.unload()
    with trelliq.load(f"{fixtures}/qwen3_5", device, context=1024, cache="k4v8") as llm:
        marked = "<|vision_start|><|image_pad|><|vision_end|>" + PROMPT
        assert seen == llm.generate(marked, media=[picture], max_tokens=6, temperature=0, ignore_eos=True).token_ids


async def drain(job):
    """Reads a job as a slow server does: after each event, all that has been queued since."""
    events = []
    async for event in job:
        events.append(event)
        await asyncio.sleep(0)
        while not job.queue.empty():
            events.append(job.queue.get_nowait())
        if events[-1]["eos"]:
            break
    return events


async def tabby_session(fixtures, device):
    config = Config.from_directory(f"{fixtures}/qwen3_5")
    model, draft = Model.from_config(config), Model.from_config(config, component="mtp")
    tokenizer = Tokenizer.from_config(config)
    cache, draft_cache = (Cache(each, max_num_tokens=1024, max_batch_size=4, max_history=3) for each in (model, draft))
    for each in (draft, model):
        await asyncio.to_thread(list, each.load_gen(device=device))
    generator = AsyncGenerator(
        model=model,
        cache=cache,
        draft_model=draft,
        draft_cache=draft_cache,
        tokenizer=tokenizer,
        max_batch_size=4,
        max_chunk_size=2048,
        recurrent_cache_size=4 << 30,
        cpu_cache_size=0,
        num_draft_tokens=2,
        dynamic_draft_tokens=False,
        ngram_match_min=0,
    )
    assert generator.generator.max_batch_size == 4

    def start(length, **changes):
        arguments = {
            "sampler": steps.CustomSampler([steps.SS_BanTokens([2]), steps.SS_Argmax()]),
            "input_ids": [tokenizer.encode(PROMPT, encode_special_tokens=True, embeddings=[])],
            "max_new_tokens": length,
            "min_new_tokens": 0,
            "token_healing": False,
            "decode_special_tokens": True,
            "stop_conditions": list(config.eos_token_id_list),
            "banned_strings": [],
            "embeddings": [],
            "return_top_tokens": 2,
            "return_probs": True,
            "max_rq_tokens": 256,
            "stop_on_loop": (800, 2),
            "filters": [],
        }
        return AsyncJob(generator, **arguments | changes)

    letters = LLGuidanceFilter(tokenizer, trigger_token=None, eos_after_completed=True, regex="[a-c]{3}!")
    plain, formed = await asyncio.gather(drain(start(16)), drain(start(16, filters=[letters])))
    assert plain[-1]["new_tokens"] == len(tokens_of(plain)) == 16
    assert plain[-1]["accepted_draft_tokens"] + plain[-1]["rejected_draft_tokens"] > 0
    assert all(event["top_k_tokens"][0, -1].tolist() for event in plain if "text" in event)
    assert formed[-1]["eos_reason"] == "end_filter"
    assert text_of(formed)[3:] == "!"

    budgeted = start(900, stop_conditions=["zq!"], stop_on_loop=None)
    budgeted.constrain_output_now(tokenizer.encode("zq!"))
    assert (await drain(budgeted))[-1]["eos_triggering_string"] == "zq!"

    dropped = start(900)
    async for _ in dropped:
        await dropped.cancel()
    assert dropped.cancelled
    assert not isinstance(dropped.queue.get_nowait(), dict | Exception)
    assert dropped.queue.empty()

    # An unload ends the jobs that are left.
    left = start(900)
    model.unload()
    assert [event async for event in left] == []
    draft.unload()
    await generator.close()
    assert generator.jobs == {}


if __name__ == "__main__":
    webui_session(*sys.argv[1:])
    asyncio.run(tabby_session(*sys.argv[1:]))
    assert "torch" not in sys.modules
