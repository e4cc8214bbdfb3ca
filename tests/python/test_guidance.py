"""The real guidance library on trelliq.guidance."""

import json
import re

import numpy as np
import pytest

import trelliq
from support import assert_close, edit_json

guidance = pytest.importorskip("guidance")

from trelliq.guidance import Model  # noqa: E402

SNAPSHOT_INTERVAL = 256  # Of a cursor.
PERSON = {
    "type": "object",
    "properties": {"age": {"type": "integer", "minimum": 0, "maximum": 99}, "pet": {"enum": ["cat", "dog"]}},
    "required": ["age", "pet"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def smol(hub_folder, device):
    with trelliq.load(hub_folder, device, context=1024) as loaded:
        yield loaded


@pytest.fixture(params=["smol", "seeing"])
def llm(request, device):
    return request.getfixturevalue(request.param)


def converse(lm, messages):
    for message in messages:
        with guidance.library._role.role(message["role"]):
            lm += message["content"]
    return lm + ""


def record_calls(lm, monkeypatch):
    """Gives a list that gets the tokens of each call for logits, and how many of them guidance is told were cached."""
    calls, get_logits = [], lm.engine.get_logits

    def recording(token_ids, **options):
        output = get_logits(token_ids, **options)
        calls.append((list(token_ids), output["n_cached"]))
        return output

    monkeypatch.setattr(lm.engine, "get_logits", recording)
    return calls


def shared_length(first, second):
    return int(np.cumprod([a == b for a, b in zip(first, second, strict=False)]).sum())


def recomputed(calls):
    """For each call, how many tokens were computed although an earlier call had them. The last one has to be."""
    counts = []
    for index, (ids, cached) in enumerate(calls):
        seen = max((shared_length(ids, earlier) for earlier, _ in calls[:index]), default=0)
        counts.append(max(0, min(seen, len(ids) - 1) - cached))
    return counts


def test_select_regex_and_json_in_chat_roles(llm):
    lm = Model(llm, echo=False)
    with guidance.system():
        lm += "Be brief."
    with guidance.user():
        lm += "What is the capital of France?"
    with guidance.assistant():
        lm += "It is " + guidance.select(["Rome", "Paris", "Oslo"], name="city")
        lm += ", since " + guidance.gen("year", regex=r"\d{3}", temperature=0) + ". "
        lm += guidance.json("person", schema=PERSON, temperature=0)
    assert lm["city"] in (["Paris"] if llm.info.state_bytes == 0 else ["Rome", "Paris", "Oslo"])
    assert re.fullmatch(r"\d{3}", lm["year"])
    person = json.loads(lm["person"])
    assert 0 <= person["age"] <= 99
    assert person["pet"] in ("cat", "dog")
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is the capital of France?"},
        {"role": "assistant", "content": f"It is {lm['city']}, since {lm['year']}. {lm['person']}"},
    ]
    assert str(lm + "") == llm.tokenizer.decode(llm.tokenizer.encode_chat(messages, add_generation_prompt=False))


def test_a_free_reply_is_that_of_chat_and_ends_with_the_turn(smol):
    question = "Name the capital of France in one word."
    with guidance.user():
        lm = Model(smol, echo=False) + question
    with guidance.assistant():
        lm += guidance.gen("answer", max_tokens=30, temperature=0)
    reply = smol.chat([{"role": "user", "content": question}], max_tokens=30, temperature=0)
    assert (lm["answer"], "stop") == (reply.text, reply.finish_reason)


@pytest.mark.parametrize("echo", [False, True])
def test_forks_recompute_nothing_before_the_last_snapshot(llm, echo, monkeypatch):
    hybrid = llm.info.state_bytes > 0
    root = Model(llm, echo=echo)
    calls = record_calls(root, monkeypatch)
    root += f"Echo is {echo}." + " It was a fine day, and they walked to the town." * (40 if hybrid else 2) + "\n"

    def go_on(lm, text):
        return lm + text + guidance.gen("words", regex="[a-z ]{8}", temperature=0)

    first = go_on(root, "Elizabeth, who had not said one word since they left the house that morning, was")
    second = go_on(root, "Nobody could tell what the gentleman thought of all this, but he")
    first, second = go_on(first, ". Then she"), go_on(second, ". Then he")

    assert len(calls[-1][0]) > (2 * SNAPSHOT_INTERVAL if hybrid else 20)
    counts = recomputed(calls)
    assert max(counts) <= (SNAPSHOT_INTERVAL if hybrid else 1)
    assert sum(count > 1 for count in counts) <= 3  # Only a change of fork goes back.
    usage = second._get_usage()
    assert 0 < usage.cached_input_tokens < usage.input_tokens


def test_logits_are_the_models_however_the_sequence_changes(seeing):
    engine = Model(seeing, echo=False).engine
    base = seeing.tokenizer.encode("It is a truth universally acknowledged, that a single man in possession of")
    known = seeing.tokenizer._backend.get_vocab_size()
    sequences = [base[:5], base, base, base[:3], [*base[:3], 9, 8, 7], [*base, 6, 5], base[:9], [4, *base]]
    for every in (False, True):
        for ids in sequences:
            output = engine.get_logits(ids, every)
            rows = output["logits"]
            assert rows.shape[1] == engine.tokenizer._ll_tokenizer.vocab_size
            assert every or len(rows) == 1
            assert_close(seeing.logits(ids)[-len(rows) :, :known], rows[:, :known])
            assert output["n_tokens"] == len(ids) >= output["n_cached"]
            rows[:] = np.nan  # guidance's filters write to them.
    assert engine.get_logits(sequences[-1])["n_cached"] == len(sequences[-1])


TEMPLATES = {
    "default system prompt": (
        "{% if messages[0].role != 'system' %}Be kind.\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    ),
    "system inside the first turn": (
        "{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
        "{% for m in messages if m.role != 'system' %}<|im_start|>{{ 'model' if m.role == 'assistant' else m.role }}\n"
        "{{ system if loop.first }}{{ m.content }}<|im_end|>\n{% endfor %}"
    ),
    "another end for the last message": (
        "{% if messages[-1].role == 'system' %}{{ raise_exception('No question.') }}{% endif %}"
        "{% for m in messages %}[{{ m.role }}{{ mood }}]{{ m.content }}{{ '[done]' if loop.last else '[more]' }}"
        "{% endfor %}"
    ),
}


@pytest.mark.parametrize("template", TEMPLATES)
def test_roles_are_written_as_the_models_template_writes_them(folder, template):
    (folder / "chat_template.jinja").write_text(TEMPLATES[template])
    root = Model(folder, echo=False, device="cpu", context=256, template_vars={"mood": "!"})
    roles = ["system", "user", "assistant", "user", "assistant"]
    messages = [{"role": role, "content": f"Text {index}"} for index, role in enumerate(roles)]
    for part in (messages, messages[1:], messages[:2]):
        ids = root.llm.tokenizer.encode_chat(part, add_generation_prompt=False, template_vars={"mood": "!"})
        assert str(converse(root, part)) == root.llm.tokenizer.decode(ids)


def test_a_model_with_no_template_takes_text_or_a_given_template(folder):
    edit_json(folder / "tokenizer_config.json", drop=["chat_template"])
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    lm = Model(str(folder), echo=False, device="cpu", context=256)
    assert re.fullmatch("[ab]{3}", str(lm + guidance.gen(regex="[ab]{3}")))
    hello = [{"role": "user", "content": "Hi"}]
    with pytest.raises(trelliq.CheckpointError, match="no chat template"):
        converse(lm, hello)
    given = Model(lm.llm, echo=False, chat_template=guidance.chat.ChatMLTemplate)
    assert str(converse(given, hello)) == "<|im_start|>user\nHi<|im_end|>\n"
    with pytest.raises(trelliq.ContextError):
        lm + "x y " * 300 + guidance.gen(max_tokens=1)


def test_arguments_that_cannot_be_honoured_are_named(seeing):
    with pytest.raises(trelliq.ArgumentError, match="context"):
        Model(seeing, context=256)
    with pytest.raises(trelliq.ArgumentError, match="chat_template"):
        Model(seeing, chat_template="{{ messages }}")
