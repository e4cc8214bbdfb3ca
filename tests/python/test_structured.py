"""Grammars, and constraints of the caller's own."""

import gc
import json
import re
import threading
import weakref
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

import tiny
import trelliq
from support import TIMEOUT, edit_json, run_python, user

PROMPT = "It is a truth"
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["é", "b"]}, "maxItems": 3},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}


def test_a_schema_sampled_many_times_is_always_valid(austen):
    replies = [austen.generate(PROMPT, json_schema=SCHEMA, temperature=2, seed=seed) for seed in range(40)]
    for reply in replies:
        assert reply.finish_reason == "stop"
        jsonschema.validate(json.loads(reply.text), SCHEMA)
    assert len({reply.text for reply in replies}) > 10


def test_every_form_of_a_schema(austen):
    forms = (SCHEMA, json.dumps(SCHEMA), "\ufeff" + json.dumps(SCHEMA, indent=2).replace("\n", "\r\n"))
    assert len({austen.generate(PROMPT, json_schema=form, seed=1).text for form in forms}) == 1


def test_a_pydantic_model_gets_its_own_fields_and_tags(austen):
    class Cat(pydantic.BaseModel):
        kind: Literal["cat"] = "cat"
        purrs: bool

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"] = "dog"

    class Home(pydantic.BaseModel):
        pet: Cat | Dog = pydantic.Field(discriminator="kind")

    for seed in range(10):
        text = austen.generate(PROMPT, json_schema=Home, temperature=3, seed=seed, max_tokens=100).text
        assert Home.model_validate_json(text).model_dump() == json.loads(text)


def test_schemas_that_describe_one_object_together_keep_all_its_keys(austen):
    halves = [{"type": "object", "properties": {key: {"const": 1}}, "required": [key]} for key in "ab"]
    assert re.match(r'{"a": ?1, ?"b": ?1', austen.generate(PROMPT, json_schema={"allOf": halves}, max_tokens=30).text)
    with pytest.raises(trelliq.ArgumentError, match=r"uniqueItems.*lenient"):
        austen.generate(PROMPT, json_schema={"type": "array", "uniqueItems": True})


@pytest.mark.parametrize(
    "option",
    [
        {"regex": r"(yes|no), [0-9]{3}"},
        {"grammar": 'start: ("yes" | "no") ", " /[0-9]{3}/'},
        {"grammar": '# GBNF\nroot ::= word ", " [0-9] [0-9] [0-9]\nword ::= "yes" | "no"'},
        {"grammar": '\ufeffroot ::= word ", " [0-9]{3}\r\nword ::= "yes" | "no"\r\n'},
    ],
    ids=["regex", "lark", "gbnf", "gbnf from Windows"],
)
def test_a_grammar_is_followed_to_its_end(austen, option):
    for seed in range(5):
        reply = austen.generate(PROMPT, temperature=3, seed=seed, ignore_eos=True, min_tokens=50, **option)
        assert re.fullmatch(r"(yes|no), [0-9]{3}", reply.text)
        assert reply.finish_reason == "stop"
    assert austen.generate(PROMPT, max_tokens=2, **option).finish_reason == "length"
    exact = austen.generate(PROMPT, temperature=3, seed=seed, max_tokens=len(reply.token_ids), **option)
    assert (exact.text, exact.finish_reason) == (reply.text, "stop")


def test_a_grammar_is_rewound_with_banned_strings(austen):
    for seed in range(5):
        reply = austen.generate(PROMPT, regex="[ab]{30}", banned_strings=["aa", "bbb"], temperature=3, seed=seed)
        assert re.fullmatch("[ab]{30}", reply.text)
        assert not re.search("aa|bbb", reply.text)


def test_any_end_token_ends_a_grammar_that_could_go_on(folder, device):
    edit_json(folder / "generation_config.json", eos_token_id=[1, 2, 0])
    with trelliq.load(folder, device, context=256) as llm:
        for end in llm.info.eos_tokens:
            reply = llm.chat(user("Count"), regex="[0-9]{2,}", logit_bias={end: 100}, ignore_eos=True)
            assert (len(reply.text), reply.token_ids[-1], reply.finish_reason) == (2, end, "stop")


def test_a_grammar_keeps_its_sentencepiece_space(folder, device):
    tiny.save_sentencepiece_tokenizer(folder, "first")
    with trelliq.load(folder, device, context=256) as llm:
        assert llm.chat(user("hello"), regex=" héllo").text == " héllo"


def test_every_form_of_a_constraints_answer(austen):
    size = austen.info.vocab_size
    one_hot = np.arange(size) == 77
    for answer in ([77], {77}, np.array([77]), one_hot, {77: 1000}, one_hot * 1000.0, np.where(one_hot, 0, -np.inf)):
        assert austen.generate(PROMPT, max_tokens=3, constraint=lambda _, same=answer: same).token_ids == [77] * 3
    for answer in (
        5,
        "ab",
        [size],
        [-1],
        np.ones(3, bool),
        one_hot.astype(int),
        {size: 1},
        {1: "a"},
        {1: np.nan},
        [[1]],
    ):
        with pytest.raises(trelliq.ArgumentError, match="constraint"):
            austen.generate(PROMPT, max_tokens=3, constraint=lambda _, same=answer: same)


def test_a_constraint_sees_the_reply_and_narrows_a_grammar(austen):
    seen = []
    [seven] = austen.tokenizer.encode("7", add_special_tokens=False)

    def constraint(reply):
        seen.append(reply)
        return [seven, *austen.tokenizer.encode("x")] if len(reply) % 2 == 0 else None

    reply = austen.generate(PROMPT, regex="[0-9]{4}", constraint=constraint, temperature=5)
    assert re.fullmatch("7[0-9]7[0-9]", reply.text)
    assert seen == [reply.token_ids[:length] for length in range(4)]


def test_a_constraint_that_raises_fails_only_its_request(austen):
    def constraint(reply):
        return {0: 1 / (3 - len(reply))}

    with austen.stream(PROMPT, max_tokens=50, ignore_eos=True) as other:
        with pytest.raises(ZeroDivisionError):
            austen.generate(PROMPT, constraint=constraint, ignore_eos=True)
        with pytest.raises(ZeroDivisionError):
            list(austen.stream(PROMPT, constraint=constraint, ignore_eos=True))
        assert sum(len(piece.token_ids) for piece in other) == 50
    assert austen.stats().used_pages == 0


def test_a_constraint_may_use_the_model(austen):
    def constraint(reply):
        return austen.generate([5, *reply], max_tokens=1, temperature=0).token_ids

    expected = austen.generate([5], max_tokens=3, temperature=0).token_ids
    assert austen.generate(PROMPT, max_tokens=3, constraint=constraint).token_ids == expected


def test_a_constraint_may_hold_the_last_reference_to_its_model(plain_model, device):
    freed = threading.Event()
    llm = trelliq.load(plain_model, device, context=256)
    weakref.finalize(llm, freed.set)
    llm.generate([5], max_tokens=2, constraint=lambda _, held=llm: None)
    del llm
    gc.collect()
    assert freed.wait(TIMEOUT)


def test_exit_during_a_constrained_reply_is_clean(plain_model, device):
    script = """
import sys, trelliq
stream = trelliq.load(*sys.argv[1:]).stream("a", regex="[a-z]+", min_tokens=9999, constraint=lambda reply: None)
next(stream)
"""
    done = run_python(script, plain_model, device)
    assert (done.returncode, done.stderr) == (0, "")
