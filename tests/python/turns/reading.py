"""Runs a parser, and gathers its parts as a client would."""

import json
from dataclasses import dataclass, field

from spellings import TOOLS

from trelliq._turns import Arguments, Call, Parser, Reasoning
from trelliq._turns.formats import FORMATS
from trelliq._turns.parser import Expectation


@dataclass
class Read:
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    """Names and arguments. Arguments that aren't JSON are left as text."""


def parser(name, tools=TOOLS, **expected):
    return Parser(Expectation(FORMATS[name], FORMATS[name].thinking, tools=tools, **expected))


def joined(parts):
    """With neighbours of one kind made one."""
    result = []
    for part in parts:
        assert isinstance(part, Call) or part.text
        if result and not isinstance(part, Call) and type(part) is type(result[-1]):
            result[-1] = type(part)(result[-1].text + part.text)
        else:
            result.append(part)
    return result


def parts_of(reader, pieces):
    parts = joined([part for piece in pieces for part in reader.feed(piece)] + reader.finish())
    assert reader.calls == sum(isinstance(part, Call) for part in parts)
    return parts


def gathered(parts):
    result = Read()
    for before, part in zip([None, *parts], parts, strict=False):
        if isinstance(part, Call):
            result.calls.append((part.name, ""))
        elif isinstance(part, Arguments):
            assert isinstance(before, Call)
            try:
                result.calls[-1] = (before.name, json.loads(part.text))
            except ValueError:
                result.calls[-1] = (before.name, part.text)
        elif isinstance(part, Reasoning):
            result.reasoning += part.text
        else:
            result.text += part.text
    return result


def read(name, text, **expected):
    """Reads it both whole and a character at a time."""
    parts = parts_of(parser(name, **expected), [text])
    assert parts_of(parser(name, **expected), text) == parts
    return gathered(parts)
