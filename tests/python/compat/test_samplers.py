"""ExLlamaV3's sampler steps and presets, against a NumPy statement of their maths."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trelliq
from exllamav3 import Config, Tokenizer
from exllamav3._sampling import apply_sampler
from exllamav3.generator import sampler as s
from support import log_softmax
from trelliq import _core

TEXT = "It is a truth, it is a truth, and she was not a little; and she was very much, and she was"


def softmax(logits):
    return np.exp(log_softmax(logits))


def weights(history, sustain, decay):
    """(token, w) from the newest on."""
    for d, token in enumerate(reversed(history), 1):
        if sustain < 0 or d < sustain + decay:
            yield token, 1 if sustain < 0 or d <= sustain else 1 - (d - sustain) / decay


def stated(step, logits, history):
    """The logits after one step."""
    p, ranked = softmax(logits), np.argsort(-logits, kind="stable")
    kept = np.ones(len(logits), bool)
    match step:
        case s.SS_Temperature():
            return logits / step.temperature
        case s.SS_TopK() if step.top_k >= 1:
            kept[ranked[step.top_k :]] = False
        case s.SS_TopP() if step.top_p < 1:
            kept[ranked[1:]] = np.cumsum(p[ranked])[1:] <= step.top_p
        case s.SS_MinP():
            kept = p >= step.min_p * p.max()
        case s.SS_Argmax():
            kept[ranked[1:]] = False
        case s.SS_BanTokens():
            kept[[token for token in step.token_ids if token < len(logits)]] = False
        case s.SS_LogitBias():
            usable = {token: bias for token, bias in step.logit_bias.items() if bias < np.inf}
            return logits + [usable.get(token, 0) for token in range(len(logits))]
        case s.SS_RepP() | s.SS_PresFreqP():
            most, total = np.zeros(len(logits)), np.zeros(len(logits))
            for token, w in weights(history, step.sustain_range, step.decay_range):
                most[token], total[token] = max(most[token], w), total[token] + w
            if isinstance(step, s.SS_PresFreqP):
                return logits - step.freq_p * total - step.pres_p * most
            return logits * (1 - most + most * np.where(logits > 0, 1 / step.rep_p, step.rep_p))
        case s.SS_XTC():
            top = [token for token in ranked if p[token] >= step.threshold and token not in step.protected_token_ids]
            m, logits = p[top[:-1]].sum(), logits.copy()
            with np.errstate(divide="ignore"):
                logits[top[:-1]] += np.log((1 - step.probability) / (1 + step.probability * m / (1 - m)))
    return np.where(kept, logits, -np.inf)


def adapted(step, p, chosen):
    b = 1 / (1 - min(step.decay, 0.99))
    a = step.target * b
    for probability in chosen:
        a, b = probability + step.decay * a, 1 + step.decay * b
    x = np.abs(p - np.clip(2 * step.target - a / b, 0, 1)) / 0.3
    return np.where(p >= 1e-8, 5 - 10 * x**2 / (1 + x), -np.inf)


def mix(value):
    """The engine's hash, of arrays of uint64."""
    value = (value + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    value = (value ^ value >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ value >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return value ^ value >> np.uint64(31)


def gumbel(seed, draw, size):
    """With the engine's own noise, each token shows whether the distribution was right, and few draws are needed."""
    noise = mix(mix(np.array([seed], np.uint64)) + np.uint64(draw))
    uniform = ((mix(noise + np.arange(size, dtype=np.uint64)) >> np.uint64(32)) + 0.5) / 2**32
    return -np.log(-np.log1p(-uniform))


class Bench:
    def __init__(self, folder, llm):
        self.llm = llm
        self.tokenizer = Tokenizer.from_config(Config.from_directory(folder))
        self.prompt = self.tokenizer.encode(TEXT)[0].tolist()
        self.logits = llm.logits(self.prompt)[-1]

    def replies(self, sampler, seeds, tokens):
        request = _core.Request()
        request.max_tokens, request.ignore_eos = tokens, True
        apply_sampler(request, sampler, self.llm.info.vocab_size)
        requests = []
        for request.seed in range(seeds):
            requests.append(request.for_prompt(self.prompt, [], None))
        return [generation.finish().tokens for generation in self.llm._engine.submit(requests)]

    def wrong_share(self, sampler, steps=None, seeds=40, tokens=1):
        """Of the engine's draws: those that aren't the best under the statement, given the same noise."""
        steps = sampler.steps if steps is None else steps
        rows, wrong = {}, 0
        for seed, reply in enumerate(self.replies(sampler, seeds, tokens)):
            known = (*self.prompt, *reply[:-1])
            if known not in rows:
                rows[known] = self.llm.logits(known)[-tokens:, : self.tokenizer.actual_vocab_size]
            chosen = []
            for draw, token in enumerate(reply):
                logits = rows[known][draw].astype(np.float64)
                for step in steps:
                    logits = stated(step, logits, self.prompt + reply[:draw])
                p = softmax(logits)
                if isinstance(steps[-1], s.SS_AdaptiveP) and steps[-1].target < 1:
                    logits = adapted(steps[-1], p, chosen)
                    chosen.append(p[token])
                scores = logits + gumbel(seed, draw, len(logits))
                wrong += scores[token] < scores.max() - 1e-3
        return wrong / (seeds * tokens)


@pytest.fixture(scope="module")
def bench(fixtures, austen):
    """On a deterministic engine, whose draws see exactly the logits that it reports."""
    return Bench(fixtures / "llama", austen)


def test_each_step_follows_its_statement_and_matters(bench):
    likely = np.argsort(-bench.logits)[:4].tolist()
    plain = bench.replies(s.CustomSampler([]), 64, 1)
    for step in [
        s.SS_Temperature(0.4),
        s.SS_TopK(3),
        s.SS_TopP(0.5),
        s.SS_TopP(0),
        s.SS_MinP(0.4),
        s.SS_RepP(5),
        s.SS_RepP(5, -1),
        s.SS_RepP(5, 2, 30),
        s.SS_PresFreqP(-3, 0, -1),
        s.SS_PresFreqP(0.5, -2, 4, 12),
        s.SS_LogitBias({likely[0]: -np.inf, likely[3]: 2, 5: np.nan, 6: np.inf, 10**6: 9}),
        s.SS_BanTokens([*likely[:2], 10**6]),
        s.SS_XTC(0.8, 0.01),
        s.SS_XTC(1, 0.01, protected_token_ids=likely[:1]),
        s.SS_AdaptiveP(0.02, 0.9),
        s.SS_Argmax(),
    ]:
        sampler = s.CustomSampler([step])
        assert bench.wrong_share(sampler, seeds=64) == 0, (step, vars(step))
        assert bench.replies(sampler, 64, 1) != plain, (step, vars(step))


def test_top_p_drops_the_crossing_token(bench):
    p = softmax(bench.logits)
    ranked = np.argsort(-p)
    sampler = s.CustomSampler([s.SS_TopP(p[ranked[:2]].sum() + p[ranked[2]] / 2), s.SS_Temperature(100), s.SS_Sample()])
    assert {token for [token] in bench.replies(sampler, 40, 1)} == set(ranked[:2].tolist())


@pytest.mark.parametrize(("sustain", "decay", "seen"), [(3, 0, 2), (1, 0, 0), (0, 0, 0), (2, 2, 3), (-1, 0, 1000)])
def test_the_penalties_window(bench, sustain, decay, seen):
    # A huge reward leaves only the tokens in the window, and a huge temperature makes those alike.
    reward = s.SS_PresFreqP(-1e5, 0, sustain, decay)
    sampler = s.CustomSampler([reward, s.SS_TopK(len(set(bench.prompt[-seen:])) if seen else 1), s.SS_Temperature(1e6)])
    drawn = {token for [token] in bench.replies(sampler, 200, 1)}
    assert drawn == (set(bench.prompt[-seen:]) if seen else set(bench.replies(s.ArgmaxSampler(), 1, 1)[0]))


WINDOW = st.sampled_from([(10**8, 0), (5, 0), (3, 9), (-1, 0)])
STEPS = st.one_of(
    st.builds(s.SS_Temperature, st.sampled_from([0.5, 1, 1.8])),
    st.builds(s.SS_TopK, st.sampled_from([0, 6, 50])),
    st.builds(s.SS_TopP, st.sampled_from([0.7, 0.95, 1])),
    st.builds(s.SS_MinP, st.sampled_from([0, 0.02, 0.2])),
    st.builds(lambda window: s.SS_PresFreqP(-0.7, 0.3, *window), WINDOW),
    st.builds(lambda window: s.SS_RepP(1.6, *window), WINDOW),
    st.builds(s.SS_LogitBias, st.dictionaries(st.integers(0, 300), st.sampled_from([-2.0, 6.0]), max_size=9)),
    st.builds(s.SS_XTC, st.sampled_from([0, 0.5]), st.sampled_from([0.03, 0.1])),
)


@settings(max_examples=30)
@given(steps=st.lists(STEPS, min_size=2, max_size=6))
def test_any_list_of_steps(bench, steps):
    assert bench.wrong_share(s.CustomSampler([*steps, s.SS_Sample()]), seeds=12) == 0


def test_adaptive_p_and_penalties_follow_the_reply(bench):
    for steps in ([s.SS_MinP(0.02), s.SS_AdaptiveP(0.3, 0.5)], [s.SS_RepP(1.5, 6, 6), s.SS_AdaptiveP(0.1, 1)]):
        assert bench.wrong_share(s.CustomSampler(steps), seeds=3, tokens=12) == 0


def test_presets(bench):
    t, penalties = s.SS_Temperature(2), [s.SS_RepP(2, 9, 3), s.SS_PresFreqP(0.5, 0.25, 9, 3)]
    cuts = [s.SS_MinP(0.1), s.SS_TopK(20), s.SS_TopP(0.8)]
    combo = {"rep_p": 2, "freq_p": 0.25, "pres_p": 0.5, "rep_sustain_range": 9, "rep_decay_range": 3}
    shaped = combo | {"temperature": 2, "min_p": 0.1, "top_k": 20, "top_p": 0.8}
    for preset, steps in [
        (None, [s.SS_MinP(0.08), s.SS_Temperature(0.8)]),
        (s.DefaultSampler(), [s.SS_MinP(0.08), s.SS_Temperature(0.8)]),
        (s.GreedySampler(), [s.SS_Argmax()]),
        (s.GumbelSampler(2), [t]),
        (s.CategoricalSampler(0), [s.SS_Argmax()]),
        (s.TopKSampler(5, 2), [t, s.SS_TopK(5)]),
        (s.TopPSampler(0.6, 2), [t, s.SS_TopP(0.6)]),
        (s.TopPSampler(0.6, 2, temperature_last=True), [s.SS_TopP(0.6), t]),
        (s.AdaptivePSampler(), [s.SS_MinP(0.08), s.SS_AdaptiveP(0.5, 0.9)]),
        (s.ComboSampler(), [s.SS_Sample()]),
        (s.ComboSampler(**shaped, logit_bias={"70": 9}), [s.SS_LogitBias({70: 9}), *penalties, t, *cuts]),
        (s.ComboSampler(**shaped, temp_last=True), [*penalties, *cuts, t]),
        (s.ComboSampler(**shaped, adaptive_target=0.1), [*penalties, t, *cuts, s.SS_AdaptiveP(0.1, 0.9)]),
        (s.ComboSampler(**combo, temperature=0), [*penalties, s.SS_Argmax()]),
        (s.ComboSampler(**combo, top_k=1), [*penalties, s.SS_Argmax()]),
    ]:
        assert bench.wrong_share(preset, steps) == 0, preset


def test_xtc_protects_a_tokenizers_newlines_and_added_tokens(bench):
    tokenizer = bench.tokenizer
    protected = s.SS_XTC(1, 0.1, [77], tokenizer).protected_token_ids
    assert {77, tokenizer.eos_token_id, tokenizer.single_id("\n")} <= set(protected)
    assert tokenizer.single_id("a") not in protected


def test_what_cannot_run_on_the_device_is_refused_by_name(bench):
    class Mine(s.SS_TopK):
        pass

    class Whole(s.Sampler):
        pass

    for words, make in {
        "Mine": lambda: s.CustomSampler([Mine(3)]),
        "Whole": Whole,
        "SS_Argmax": lambda: s.CustomSampler([s.SS_Argmax(), s.SS_TopK(2)]),
        "top_p": lambda: s.TopPSampler(1.5),
        "top_k": lambda: s.TopKSampler(2.5),
        "temperature": lambda: s.ComboSampler(temperature=-1),
        "logit_bias": lambda: s.ComboSampler(logit_bias={"word": 1}),
        "24 steps": lambda: s.CustomSampler([s.SS_TopK(9)] * 25),
        "fewer penalties": lambda: s.CustomSampler([s.SS_RepP(2)] * 7),
    }.items():
        with pytest.raises(trelliq.ArgumentError, match=words):
            bench.replies(make(), 1, 1)
