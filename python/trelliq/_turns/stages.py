"""A reply as stages, each of which says what tokens may come next. Prose is only watched, which needs no grammar.

A set of tokens is an integer with a bit for each. -1 allows any, and 0 means that the reply is complete.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from trelliq._errors import ArgumentError
from trelliq._grammar import Grammar

ANY = -1
Speller: TypeAlias = Callable[[int], bytes]


def bits(tokens: Iterable[int]) -> int:
    return sum(1 << token for token in set(tokens))


class Stage(Protocol):
    def allowed(self) -> int: ...

    def after(self, token: int) -> Stage | None:
        """The stage that the token leads to, which may be this one, changed; or None if it doesn't fit."""


class Fixed:
    """The same tokens to the end."""

    def __init__(self, allowed: int) -> None:
        self._allowed = allowed

    def allowed(self) -> int:
        return self._allowed

    def after(self, token: int) -> Stage:
        return self


class Bound:
    """A grammar, to the end of the reply."""

    def __init__(self, grammar: Grammar, ends: int, begun: Sequence[int] = ()) -> None:
        self._grammar = grammar
        self._ends = ends
        self._matcher = grammar.start()
        self._matcher.consume_tokens(list(begun))

    def allowed(self) -> int:
        return int.from_bytes(self._grammar.advance(self._matcher, []) or b"", "little")

    def after(self, token: int) -> Stage | None:
        if self._ends & 1 << token:
            return Fixed(0)
        return self if not self._matcher.is_stopped() and self._matcher.consume_token(token) else None


def forced(tokens: Sequence[int], then: Callable[[], Stage]) -> Stage:
    return _Forced(tokens, then) if tokens else then()


@dataclass
class _Forced:
    tokens: Sequence[int]
    then: Callable[[], Stage]

    def allowed(self) -> int:
        return 1 << self.tokens[0]

    def after(self, token: int) -> Stage | None:
        return forced(self.tokens[1:], self.then) if token == self.tokens[0] else None


@dataclass
class Either:
    """Stages side by side until one is left. In one grammar, their lexemes would get in each other's way."""

    stages: list[Stage]
    ends: int

    def allowed(self) -> int:
        allowed = 0
        for stage in self.stages:
            allowed |= stage.allowed() or self.ends
        return allowed

    def after(self, token: int) -> Stage | None:
        self.stages = [following for stage in self.stages if (following := stage.after(token))]
        return self if len(self.stages) > 1 else next(iter(self.stages), None)


@dataclass
class Gap:
    """The empty line that models leave after their reasoning, and that the parser drops."""

    newlines: frozenset[int]
    then: Stage
    left: int = 2

    def allowed(self) -> int:
        return self.then.allowed() | bits(self.newlines)

    def after(self, token: int) -> Stage | None:
        if token not in self.newlines:
            return self.then.after(token)
        self.left -= 1
        return self if self.left else self.then


@dataclass
class Exit:
    """A marker that ends prose. A token may run past it, so what follows is told the rest of that token."""

    marker: bytes
    overruns: Mapping[int, Mapping[int, bytes]]
    """By how much of the marker is there: the tokens that would run past it, and their rests."""
    misfits: Callable[[Mapping[int, bytes]], Iterable[int]]
    """Which of such tokens can't be followed."""
    enter: Callable[[bytes], Stage]
    _barred: dict[int, int] = field(default_factory=dict)

    def barred(self, tail: bytes) -> int:
        barred = 0
        for length, tokens in self.overruns.items():
            if tail.endswith(self.marker[:length]):
                if length not in self._barred:
                    self._barred[length] = bits(self.misfits(tokens))
                barred |= self._barred[length]
        return barred


@dataclass
class Prose:
    """Any of the `usual` tokens until an exit. After `budget` tokens, it goes on with `overdue` instead."""

    spell: Speller
    exits: Sequence[Exit]
    usual: int = ANY
    budget: int | None = None
    overdue: Callable[[], Stage] | None = None
    _tail: bytes = b""

    def allowed(self) -> int:
        allowed = self.usual
        for exit_ in self.exits:
            if barred := exit_.barred(self._tail):
                allowed &= ~barred
        return allowed

    def after(self, token: int) -> Stage:
        text = self._tail + self.spell(token)
        for exit_ in self.exits:
            _, found, rest = text.partition(exit_.marker)
            if found:
                return exit_.enter(rest)
        self._tail = text[-64:]  # Longer than any marker.
        if self.budget is not None:
            self.budget -= 1
        return self.unless_overdue()

    def unless_overdue(self) -> Stage:
        return self.overdue() if self.overdue and self.budget == 0 else self


@dataclass
class Opening:
    """The start of a reply, until it is clear whether the model reasons or answers."""

    spell: Speller
    marker: bytes
    invited: Mapping[bytes, int]
    """The marker's next token after each of its beginnings. These are allowed whatever the answer allows."""
    reasoning: Callable[[], Stage]
    answer: Stage | None
    _seen: bytes = b""

    def allowed(self) -> int:
        allowed = self.answer.allowed() if self.answer else 0
        if self._seen in self.invited and (allowed or not self.answer):
            allowed |= 1 << self.invited[self._seen]
        return allowed

    def after(self, token: int) -> Stage | None:
        self._seen = (self._seen + self.spell(token)).lstrip()
        if self._seen.startswith(self.marker):
            return self.reasoning()
        self.answer = self.answer and self.answer.after(token)
        return self if self.marker.startswith(self._seen) else self.answer


@dataclass
class _Progress:
    stage: Stage
    allowed: int = ANY
    mask: bytes = b""


class Staged:
    """Stages as the guide of any number of replies."""

    def __init__(self, first: Callable[[], Stage], vocab_size: int) -> None:
        self._first = first
        self._all = (1 << vocab_size) - 1
        self._size = (vocab_size + 31) // 32 * 4

    def start(self) -> _Progress:
        return _Progress(self._first())

    def advance(self, progress: _Progress, tokens: list[int]) -> bytes | None:
        for token in tokens:
            if (stage := progress.stage.after(token)) is None:
                raise ArgumentError("The reply's grammar can't be followed. Simplify the schemas or the grammar.")
            progress.stage = stage
        allowed = progress.stage.allowed()
        if allowed != progress.allowed:
            progress.allowed = allowed
            progress.mask = b"" if allowed == ANY else (allowed & self._all).to_bytes(self._size, "little")
        return progress.mask if allowed else None

    def is_completed_by(self, progress: _Progress, token: int) -> bool:
        stage = progress.stage.after(token)
        return stage is not None and not stage.allowed()
