"""Reads a text that arrives in pieces. What reads is a generator, which yields when it needs more."""

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeAlias, TypeVar

from trelliq._turns.formats import FIELDS, KEY_CHARACTER, NAME_CHARACTER, OPTIONAL_SPACE

_Result = TypeVar("_Result")
Steps: TypeAlias = Generator[None, None, _Result]
Sink: TypeAlias = Callable[[str], None]

# Every cue is of bounded length, so trying it again with each piece takes linear time.
SPACE = r"\s{0,32}"
NEWLINES = r"\n{0,8}"
MAX_NAME = 256
_FIELDS = {
    "{name}": f"({NAME_CHARACTER}{{1,{MAX_NAME}}}+)",
    "{key}": f"({KEY_CHARACTER}{{1,{MAX_NAME}}}+)",
    "{flag}": "([a-z]{1,5}+)",
    "{id}": r"\w{1,64}+",
}


class Cue:
    """Patterns to look for, by kind, after what the expression `lead` matches. A match's `lastgroup` is its kind."""

    def __init__(self, lead: str = "", **kinds: Iterable[str]) -> None:
        atoms = {kind: [_atoms(text) for text in patterns if text.strip()] for kind, patterns in kinds.items()}

        def expression(wrapper: str) -> str:
            groups = [
                f"(?P<{kind}>{'|'.join(''.join(map(wrapper.format, pattern)) for pattern in patterns)})"
                for kind, patterns in atoms.items()
                if patterns
            ]
            return f"{lead}(?:{'|'.join(groups)})" if groups else "(?!)"

        self.whole = re.compile(expression("{}"))
        self.begun = re.compile(r"(?!\Z)" + expression(r"(?:{}|\Z)"))
        """Also matches a beginning that runs to the end of the text."""


def _atoms(pattern: str) -> list[str]:
    atoms = []
    for part in FIELDS.split(pattern.strip("\n").rstrip()):
        if part in _FIELDS:
            atoms.append(_FIELDS[part])
            continue
        for index, text in enumerate(OPTIONAL_SPACE.split(part)):
            atoms += [SPACE] if index % 2 else map(re.escape, text)
    return atoms


def fields(match: re.Match[str]) -> list[str]:
    """What filled the pattern's {name}, {key} and {flag}."""
    return [group for group in match.groups() if group is not None][1:]


class Reader:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False
        self.taken: list[str] = []
        """What has been read since its owner last cleared this."""

    def add(self, text: str) -> None:
        self.text, self.at = self.text[self.at :] + text, 0

    def take(self, count: int) -> str:
        piece = self.text[self.at : self.at + count]
        self.at += len(piece)
        self.taken.append(piece)
        return piece

    def peek(self, count: int = 1) -> Steps[str]:
        """It is shorter only at the end."""
        while len(self.text) - self.at < count and not self.ended:
            yield
        return self.text[self.at : self.at + count]

    def match(self, cue: Cue) -> Steps[re.Match[str] | None]:
        """Reads the cue if it comes next, and otherwise nothing."""
        while not self.ended and self._runs_out_in(cue):
            yield
        if match := cue.whole.match(self.text, self.at):
            self.take(match.end() - self.at)
        return match

    def _runs_out_in(self, cue: Cue) -> bool:
        begun = cue.begun.match(self.text, self.at)
        return (begun.end() if begun else self.at) == len(self.text)

    def drop_unfinished(self, cue: Cue) -> bool:
        """Reads the rest of a text that has ended where the cue was to come, or inside it."""
        if ran_out := self.ended and self._runs_out_in(cue):
            self.take(len(self.text))
        return ran_out

    def until(self, cue: Cue, sink: Sink) -> Steps[re.Match[str] | None]:
        """Reads up to and including the cue, or to the end. The sink gets what precedes it."""
        while True:
            found = (cue.whole if self.ended else cue.begun).search(self.text, self.at)
            if piece := self.take((found.start() if found else len(self.text)) - self.at):
                sink(piece)
            if self.ended or (found and found.end() < len(self.text)):
                return (yield from self.match(cue))
            yield

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Steps[str]:
        """Reads all that an expression such as [a-z]+ matches. Returns the next character, or none at the end."""
        while True:
            if found := characters.match(self.text, self.at):
                piece = self.take(found.end() - self.at)
                if sink:
                    sink(piece)
            if self.at < len(self.text) or self.ended:
                return self.text[self.at : self.at + 1]
            yield
