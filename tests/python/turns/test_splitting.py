"""However a reply is cut into pieces, it reads the same."""

import itertools
import random
import re

import pytest
from reading import gathered, parser, parts_of
from spellings import SPELLINGS, answer, thought

from trelliq._turns import FORMAT_NAMES

NOISE = [*"{}[]<>\"',:\\ \n", "\n" * 9, " " * 33, "\\u00e", "true", "-1.5", "é", "x" * 70, "y" * 257, '"name"']


def damaged(name, rng):
    """Most random text has no marker, so this starts from right replies."""
    spelling = SPELLINGS[name]
    sections = [thought(name, "Hm."), answer(name, "Rain."), spelling.one, spelling.both, spelling.of(spelling.clock)]
    words = re.findall(r"</?[^<>]*>|\[[A-Z_/]+\]|\w+|\W", "".join(rng.choices(sections, k=rng.randint(1, 3))))
    for _ in range(rng.randint(0, 4)):
        at = rng.randrange(len(words) + 1)
        word = rng.choice(NOISE + words)
        words[at : at + rng.randint(0, 2)] = [rng.choice([word, word, word[: len(word) // 2], ""])]
    text = "".join(words)
    return text[: rng.randint(0, len(text))] if rng.random() < 0.3 else text


def cut(text, places):
    return [text[start:end] for start, end in itertools.pairwise([0, *places, len(text)])]


@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_every_place_to_cut_a_reply(name):
    text = thought(name, "Hm.") + SPELLINGS[name].both
    whole = parts_of(parser(name), [text])
    assert len(gathered(whole).calls) == 2
    for at in range(len(text)):
        assert parts_of(parser(name), cut(text, [at])) == whole, at


@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_random_cuts_of_damaged_replies(name):
    rng = random.Random(name)
    calls = 0
    for _ in range(80):
        text = damaged(name, rng)
        place = rng.choice(["start", "start", "reasoning", "text"])
        expected = {"place": place, "calls_only_first": rng.random() < 0.2, "goes_on": rng.random() < 0.2}
        expected["enforced"] = rng.random() < 0.2
        whole = parts_of(parser(name, **expected), [text])
        for pieces in (text, cut(text, sorted(rng.choices(range(len(text) + 1), k=8)))):
            assert parts_of(parser(name, **expected), pieces) == whole, (pieces, expected)
        made = gathered(whole).calls
        # Only the last call can have been cut off.
        assert all(isinstance(arguments, dict) for _, arguments in made[:-1]), text
        calls += len(made)
    assert calls > 10


def test_every_way_to_cut_a_short_reply():
    text = "\n[THINK]a[/"
    whole = parts_of(parser("mistral"), [text])
    assert gathered(whole).reasoning == "a[/"
    for count in range(len(text)):
        for places in itertools.combinations(range(1, len(text)), count):
            assert parts_of(parser("mistral"), cut(text, places)) == whole
