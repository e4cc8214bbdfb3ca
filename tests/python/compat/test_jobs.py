"""Each argument of a Job, and each field of its events."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trelliq
from callers import PROMPT, Bias, text_of, tokens_of
from exllamav3 import (
    ArgmaxSampler,
    AsyncGenerator,
    AsyncJob,
    Cache,
    ComboSampler,
    Config,
    Filter,
    Generator,
    Job,
    LLGuidanceFilter,
    Model,
    Tokenizer,
)
from support import TIMEOUT, log_softmax


def load(folder, device):
    config = Config.from_directory(folder)
    model = Model.from_config(config)
    cache = Cache(model, 512)
    model.load(device=device)
    return model, cache, Tokenizer.from_config(config)


@pytest.fixture(scope="module")
def parts(fixtures, device):
    loaded = load(fixtures / "llama", device)
    yield loaded
    loaded[0].unload()


@pytest.fixture
def generator(parts):
    made = Generator(*parts)
    yield made
    made.clear_queue()


def job_for(generator, length=8, prompt=PROMPT, **arguments):
    return Job(generator.tokenizer.encode(prompt), length, **{"sampler": ArgmaxSampler()} | arguments)


def finish(generator):
    events = []
    while generator.num_remaining_jobs():
        events += generator.iterate()
    return events


def run(generator, *args, **arguments):
    generator.enqueue(job_for(generator, *args, **arguments))
    events = finish(generator)
    assert [event["eos"] for event in events] == [False] * (len(events) - 1) + [True]
    assert not events[-1].keys() & {"text", "token_ids"}
    assert events[-1]["full_completion"] == text_of(events)
    return events


def ids_of(generator, text):
    return generator.tokenizer.encode(text, encode_special_tokens=True)[0].tolist()


class Script(Filter):
    """Allows only the next of its tokens, in a mask that it overwrites."""

    def __init__(self, generator, tokens, *, bits=False, trigger=None, ends=True):
        super().__init__(generator.tokenizer, trigger, None, ends)
        self.tokens = ids_of(generator, tokens) if isinstance(tokens, str) else tokens
        width = generator.padded_vocab_size
        self.mask = np.zeros((1, width // 32), np.int32) if bits else np.zeros((1, width), np.float16)

    def reset(self):
        self.said = []

    def accept_token(self, token):
        self.said.append(token)

    def is_completed(self):
        return len(self.said) == len(self.tokens)

    def get_next_logit_mask(self):
        token = self.tokens[len(self.said)]
        if self.mask.dtype == np.int32:
            self.mask[:] = 0
            self.mask.view(np.uint32)[0, token // 32] = 1 << token % 32
        else:
            self.mask[:] = -np.inf
            self.mask[0, token] = 0
        return self.mask


class Gate(Bias):
    """Holds its job back, after two tokens, until it is opened."""

    def __init__(self, generator):
        super().__init__(generator.tokenizer, {})
        self.reached, self.opened, self.count = threading.Event(), threading.Event(), 0

    def accept_token(self, token):
        self.count += 1
        if self.count == 2:
            self.reached.set()
            self.opened.wait(TIMEOUT)


@pytest.mark.parametrize("length", [0, 1, 2, 9])
def test_n_tokens_means_n(generator, austen, length):
    events = run(generator, length)
    native = austen.generate(ids_of(generator, PROMPT), max_tokens=length, temperature=0)
    assert (tokens_of(events), text_of(events)) == (native.token_ids, native.text)
    assert (events[-1]["new_tokens"], events[-1]["eos_reason"]) == (length, "max_new_tokens")
    assert all(event["token_ids"].shape == (1, 1) for event in events if "text" in event)


def test_stages_and_counts(parts):
    generator = Generator(*parts, max_chunk_size=64)
    prompt, name = "Stages. " + PROMPT * 10, object()
    length = len(ids_of(generator, prompt))
    events = run(generator, 3, prompt, identifier=name)
    assert events[0]["stage"] == "started"
    progress = [(event["curr_progress"], event["max_progress"]) for event in events if event["stage"] == "prefill"]
    assert progress == sorted(set(progress))
    assert progress[-1] == (length, length)
    assert [event["stage"] for event in events[1 + len(progress) :]] == ["streaming"] * 4
    assert all((event["identifier"], event["serial"]) == (name, 0) for event in events)
    end = events[-1]
    assert (end["prompt_tokens"], end["cached_tokens"], end["job"].is_finished) == (length, 0, True)
    assert min(end["time_enqueued"], end["time_prefill"], end["time_generate"]) > 0
    assert "accepted_draft_tokens" not in end
    again = run(generator, 3, prompt)[-1]
    assert (again["serial"], again["cached_tokens"]) == (1, length - 1)
    assert "identifier" not in again


def test_an_end_token_stops_only_when_asked_to(generator):
    end, spelled = generator.tokenizer.eos_token_id, generator.tokenizer.eos_token
    said = [*ids_of(generator, "yes"), end, *ids_of(generator, " no")]
    assert text_of(run(generator, filters=[Script(generator, said)])) == "yes no"
    assert text_of(run(generator, filters=[Script(generator, said)], decode_special_tokens=True)) == f"yes{spelled} no"
    # The start of a stop string is pending when the stop token comes.
    events = run(generator, filters=[Script(generator, said)], stop_conditions={end, "yesterday", None, ""})
    last = events[-1]
    assert (text_of(events), tokens_of(events)) == ("yes", said[: said.index(end)])
    assert (last["eos_reason"], last["eos_triggering_token_id"]) == ("stop_token", end)
    assert (last["eos_triggering_token_str"], last["new_tokens"]) == (spelled, said.index(end) + 1)
    assert last["held"]["token_ids"].tolist() == [[end]]


def test_stop_strings_and_split_characters(generator):
    events = run(generator, 40, filters=[Script(generator, "a 猫 sat down")], stop_conditions=["t d", "sat d", "x"])
    assert text_of(events) == "a 猫 "
    assert (events[-1]["eos_reason"], events[-1]["eos_triggering_string"]) == ("stop_string", "sat d")
    [cat] = [event for event in events if "猫" in event.get("text", "")]
    assert cat["token_ids"].shape == (1, 3)


def test_min_new_tokens_seed_and_healing(generator):
    eager = [Bias(generator.tokenizer, {7: np.inf})]
    assert run(generator, filters=eager, stop_conditions=7, min_new_tokens=3)[-1]["new_tokens"] == 4
    first, second, other = (tokens_of(run(generator, 12, "A", sampler=None, seed=seed)) for seed in (-5, -5, 6))
    assert first == second != other
    healed = run(generator, 1, "It is a truth th", token_healing=True)
    pieces = generator.tokenizer.get_id_to_piece_list()
    assert pieces[tokens_of(healed)[0]] == pieces[ids_of(generator, "It is a truth th")[-1]] + text_of(healed) != " th"


def test_probabilities_are_those_of_the_raw_logits(generator):
    events = run(
        generator, 4, filters=[Script(generator, "猫 x")], return_probs=True, return_top_tokens=3, return_logits=True
    )

    def joined(name):
        return np.concatenate([event[name] for event in events if name in event], axis=1)[0]

    tokens, logits = tokens_of(events), joined("logits")
    whole = np.asarray(generator.model.forward([ids_of(generator, PROMPT) + tokens]))[0, -5:-1]
    np.testing.assert_allclose(logits, whole, atol=0.05)
    chances = np.exp(log_softmax(logits))
    np.testing.assert_allclose(joined("token_probs"), chances[range(4), tokens], rtol=1e-3)
    assert joined("top_k_tokens").tolist() == np.argsort(-logits)[:, :3].tolist()
    np.testing.assert_allclose(joined("top_k_probs"), -np.sort(-chances)[:, :3], rtol=1e-3)


def test_a_loop_ends_the_job(generator):
    end = run(generator, 40, filters=[Script(generator, [9, 8] + [300, 301] * 20)], stop_on_loop=(12, 3))[-1]
    assert (end["eos_reason"], end["new_tokens"]) == ("loop_detected", 14)


@pytest.mark.parametrize("bits", [False, True])
def test_a_trigger_starts_a_filter_and_another_ends_the_job(generator, bits):
    opening = Script(generator, [300, 301], bits=bits, ends=False)
    closing = Script(generator, [400, 401], bits=not bits, trigger=301)
    events = run(generator, filters=[opening, closing])
    assert (tokens_of(events), events[-1]["eos_reason"]) == ([300, 301, 400, 401], "end_filter")


def test_masks_combine(generator):
    tokenizer = generator.tokenizer
    summed = [Bias(tokenizer, {300: 100, 301: 150}), Bias(tokenizer, {300: 100, 302: 150})]
    assert tokens_of(run(generator, 2, filters=summed)) == [300, 300]
    both = [LLGuidanceFilter(tokenizer, regex="[ab]+"), LLGuidanceFilter(tokenizer, regex="[bc]+"), *summed]
    assert set(text_of(run(generator, 4, filters=both))) == {"b"}


def test_a_banned_string_rewinds_the_filters(generator):
    plain = text_of(run(generator, 16))
    word = max(plain.split()[1:], key=len)
    watcher = Script(generator, [0] * 99)
    watcher.get_next_logit_mask = lambda: watcher.mask
    events = run(generator, 16, banned_strings=[word.upper()], filters=[watcher])
    assert word not in text_of(events)
    assert watcher.said == tokens_of(events)[:15]


def test_grammars(generator):
    def said(**grammar):
        events = run(generator, 60, filters=[LLGuidanceFilter(generator.tokenizer, None, None, True, **grammar)])
        assert events[-1]["eos_reason"] == "end_filter"
        return text_of(events)

    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    assert json.loads(said(json_schema=schema))["ok"] in (True, False)
    assert said(lark_grammar='start: "one" | "two"') in ("one", "two")
    assert said(gbnf_grammar='root ::= "x" [0-9]')[1].isdigit()
    rest = LLGuidanceFilter(generator.tokenizer, None, "ab", True, regex="abcd", consume_prefix=True)
    assert text_of(run(generator, filters=[rest])) == "cd"
    for bad in ({"regex": "("}, {}, {"lark_grammar": "a", "gbnf_grammar": "b"}):
        with pytest.raises(ValueError, match="regex"):
            LLGuidanceFilter(generator.tokenizer, **bad)


def test_forced_output_passes_filters_and_banned_strings(generator):
    gate = Gate(generator)
    job = job_for(generator, 20, filters=[gate, Script(generator, [300] * 20)], banned_strings=["enough"])
    generator.enqueue(job)
    assert gate.reached.wait(TIMEOUT)
    job.constrain_output_now(" enough")
    gate.opened.set()
    forced, tokens = ids_of(generator, " enough"), tokens_of(finish(generator))
    assert tokens[: 2 + len(forced)] == [300, 300, *forced]
    assert len(tokens) == 20
    assert tokens[-3:] != [300] * 3


@pytest.mark.parametrize("way", ["cancel", "clear_queue", "clear", "abandon"])
@pytest.mark.parametrize("has_ended", [False, True])
def test_an_earlier_job_is_heard_of_only_if_it_was_abandoned(generator, way, has_ended):
    gate = Gate(generator)
    earlier = job_for(generator, 3 if has_ended else 400, filters=[gate])
    generator.enqueue(earlier)
    assert gate.reached.wait(TIMEOUT)
    gate.opened.set()
    if has_ended:
        generator.generate(PROMPT, 8)
    ways = {"cancel": lambda: generator.cancel(earlier), "clear_queue": generator.clear_queue}
    (ways | {"clear": generator.cache.clear, "abandon": lambda: None})[way]()
    generator.enqueue(later := job_for(generator))
    events = finish(generator)
    assert len(tokens_of([event for event in events if event["job"] is later])) == 8
    left = earlier.max_new_tokens if way == "abandon" else 0
    assert len(tokens_of([event for event in events if event["job"] is earlier])) == left
    assert any(event["job"] is earlier for event in events) == (way == "abandon")
    generator.cancel(later)
    assert generator.iterate() == []


def test_iterate_returns_while_a_job_is_stuck(generator):
    gate = Gate(generator)
    generator.enqueue(job_for(generator, filters=[gate]))
    assert (generator.num_pending_jobs(), generator.num_active_jobs()) == (1, 0)
    assert gate.reached.wait(TIMEOUT)
    assert len(tokens_of(generator.iterate())) == 2
    assert (generator.iterate(), generator.num_pending_jobs(), generator.num_active_jobs()) == ([], 0, 1)
    gate.opened.set()
    assert len(tokens_of(finish(generator))) == 6


def test_max_batch_size_makes_jobs_wait(parts):
    generator = Generator(*parts, max_batch_size=1)
    generator.enqueue([job_for(generator), job_for(generator)])
    first, second = sorted((event for event in finish(generator) if event["eos"]), key=lambda event: event["serial"])
    assert second["time_enqueued"] > first["time_prefill"]


def test_threads_share_a_generator_without_a_lock(generator):
    def work(number):
        kept, dropped = job_for(generator, 10, identifier=number), job_for(generator, 300)
        generator.enqueue([kept, dropped])
        generator.cancel(dropped)
        return [event for event in finish(generator) if "identifier" in event]

    with ThreadPoolExecutor(4) as pool:
        events = [event for part in pool.map(work, range(8)) for event in part]
    for number in range(8):
        assert len(tokens_of([event for event in events if event["identifier"] == number])) == 10
    assert len({event["serial"] for event in events if event["eos"]}) == 8


def test_a_failing_filter_costs_only_its_job(generator, parts):
    generator.enqueue([job_for(generator), job_for(generator, filters=[Filter(generator.tokenizer)])])
    events, failures = [], 0
    while generator.num_remaining_jobs():
        try:
            events += generator.iterate()
        except NotImplementedError:
            failures += 1
    assert (failures, len(tokens_of(events))) == (1, 8)

    async def read():
        job = AsyncJob(AsyncGenerator(*parts), [[5, 6]], 4, filters=[Filter(generator.tokenizer)])
        return [event async for event in job]

    with pytest.raises(NotImplementedError):
        asyncio.run(asyncio.wait_for(read(), TIMEOUT))


def test_clearing_the_cache_from_another_thread_wakes_an_async_job(parts):
    async def read():
        generator = AsyncGenerator(*parts)
        job = AsyncJob(generator, [[5, 6]], 400)
        clearing = threading.Thread(target=parts[1].clear)
        clearing.start()
        clearing.join()
        assert not isinstance(await job.queue.get(), dict | Exception)
        assert job.cancelled
        assert [event async for event in AsyncJob(generator, [[5, 6]], 2)][-1]["new_tokens"] == 2

    asyncio.run(asyncio.wait_for(read(), TIMEOUT))


def test_the_size_of_a_job(generator):
    long = [[5] * 505]
    with pytest.raises(AssertionError, match="cannot be enqueued"):
        generator.enqueue([job_for(generator), Job(long, 8)])
    assert generator.num_remaining_jobs() == 0
    generator.enqueue([Job(long), Job(long, 7, max_skips=None), Job(long, 100, max_rq_tokens=4)])
    assert [event["new_tokens"] for event in finish(generator) if event["eos"]] == [7, 7, 7]


def test_generate(generator):
    completion = text_of(run(generator))
    assert generator.generate(PROMPT, 8, sampler=ArgmaxSampler()) == PROMPT + completion
    _, end = generator.generate(generator.tokenizer.eos_token, 1, return_last_results=True)
    assert end["prompt_tokens"] == 1
    filters = [[Script(generator, "one")], [Script(generator, "two")]]
    texts, ends = generator.generate(["a", "b"], 8, filters=filters, completion_only=True, return_last_results=True)
    assert (texts, [end["eos_reason"] for end in ends]) == (["one", "two"], ["end_filter"] * 2)


def test_generate_takes_loose_sampling_options(generator):
    def reply(**options):
        return generator.generate("A", 24, seed=1, **options)

    shared = {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.01}
    loose = reply(repetition_penalty=1.3, frequency_penalty=0.5, presence_penalty=-6, **shared)
    assert loose == reply(sampler=ComboSampler(rep_p=1.3, freq_p=0.5, pres_p=-6, **shared)) != reply(**shared)
    with pytest.raises(trelliq.ArgumentError, match="top_k"):
        reply(top_k=3, sampler=ArgmaxSampler())


def test_a_generator_warns_of_tuning_and_refuses_the_unknown(parts):
    with pytest.warns(UserWarning, match="enable_defrag"):
        Generator(*parts, enable_defrag=False)
    with pytest.raises(trelliq.ArgumentError, match="lora"):
        Generator(*parts, lora="x")


def test_a_stop_token_is_named_without_decoding_the_whole_vocabulary(parts):
    model, cache, _ = parts
    generator = Generator(model, cache, tokenizer := Tokenizer.from_config(model.config))
    end = run(generator, filters=[Bias(tokenizer, {300: 100})], stop_conditions=300)[-1]
    assert "_all_pieces" not in vars(tokenizer)
    assert end["eos_triggering_token_str"] == tokenizer.get_id_to_piece_list()[300]


@pytest.mark.parametrize("drafter", ["ngram", "model"])
def test_drafting_reaches_the_engine(fixtures, device, drafter):
    model, cache, tokenizer = load(fixtures / "llama", device)
    draft, draft_cache, _ = load(fixtures / "llama", device)
    asked = {"ngram_match_min": 2} if drafter == "ngram" else {"draft_model": draft, "draft_cache": draft_cache}
    generator = Generator(model, cache, tokenizer, num_draft_tokens=1, **asked)
    repeats = [Bias(tokenizer, {300: 100})] if drafter == "ngram" else None
    end = run(generator, 21, filters=repeats)[-1]
    assert end["new_tokens"] == 21
    assert 5 <= end["accepted_draft_tokens"] <= 10  # With one a step, no more than every other token.
    model.unload()
    with pytest.raises(RuntimeError, match="not loaded"):
        run(generator)


@pytest.mark.parametrize(
    "arguments",
    [
        {"cfg_scale": 2},
        {"return_top_tokens": 101},
        {"stop_conditions": [1.5]},
        {"stop_on_loop": (4, 1)},
        {"sampler": "greedy"},
        {"max_new_tokens": -1},
        {"filters": [len]},
        {"token_healing": True, "filters": [Filter(None)]},
        {"input_ids": [np.ones((1, 2), int)] * 2},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_what_cannot_be_honoured_is_named(arguments):
    with pytest.raises(trelliq.ArgumentError, match=next(iter(arguments))):
        Job(**{"input_ids": [[1]]} | arguments)
