"""The replies that one HTTP request has running in the engine."""

import json
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from trelliq import _asyncio
from trelliq._errors import ArgumentError, Error
from trelliq._planning import Plan
from trelliq._reply import Reply, Running
from trelliq._server.served import Served
from trelliq._turns import Arguments, Call, Parser, Part

Finish: TypeAlias = Literal["stop", "length", "tool_calls"]


class Piece(NamedTuple):
    choice: int
    """Its place in the request: each prompt's `n` choices in turn."""
    reply: Reply
    parts: list[Part]
    """Of a chat's reply; a completion has none."""
    finish: Finish | None


@dataclass(frozen=True)
class Usage:
    """Totals so far. A prompt counts once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    first_token_seconds: float | None
    decode_seconds: float


class Replies:
    """Read it once, with `async for` or `gather`."""

    def __init__(self, served: Served, plan: Plan, batch: list[Running], parsers: Sequence[Parser] = ()) -> None:
        self.served = served
        self.prompts = plan.prompts
        """One for each choice."""
        self._choices = plan.choices
        self._unfinished = dict(enumerate(batch))
        self._parsers = parsers
        self._last_arguments: dict[int, list[str]] = {}
        self._latest: dict[int, Reply] = {}
        self._tokens = 0

    async def __aiter__(self) -> AsyncIterator[Piece]:
        """A reader that falls behind gets fewer and longer pieces."""
        while self._unfinished:
            await _asyncio.wait(*(running.generation for running in self._unfinished.values()), at_end=False)
            for choice in list(self._unfinished):
                if (piece := self._take(choice)) is not None:
                    yield piece

    async def gather(self) -> list[Piece]:
        """Each choice whole."""
        pieces = []
        for choice, running in list(self._unfinished.items()):
            await _asyncio.wait(running.generation, at_end=True)
            # A request that has failed gives its last tokens first, and then raises.
            while (piece := self._take(choice)) is None or piece.finish is None:
                pass
            pieces.append(piece)
        return pieces

    @property
    def usage(self) -> Usage:
        firsts = range(0, len(self.prompts), self._choices)
        replies = self._latest.values()
        return Usage(
            prompt_tokens=sum(len(self.prompts[choice].token_ids) for choice in firsts),
            cached_tokens=sum(self._latest[choice].cached_tokens for choice in firsts if choice in self._latest),
            completion_tokens=self._tokens,
            first_token_seconds=min((reply.first_token_seconds for reply in replies), default=None),
            decode_seconds=max((reply.decode_seconds for reply in replies), default=0),
        )

    def cancel(self) -> None:
        """What was made and never read still counts in `usage`."""
        for choice, running in self._unfinished.items():
            try:
                self._count(choice, running.poll())
            except Exception:  # Nobody is left to tell.
                continue
            finally:
                running.cancel()
        self._unfinished = {}

    def _count(self, choice: int, reply: Reply | None) -> None:
        if reply is not None:
            self._latest[choice] = reply
            self._tokens += len(reply.token_ids)

    def _take(self, choice: int) -> Piece | None:
        try:
            reply = self._unfinished[choice].poll()
        except Error as error:
            if not isinstance(error, ArgumentError):
                self.served.suspect(error)
            raise
        if reply is None:
            return None
        self._count(choice, reply)
        if reply.finish_reason == "cancelled":
            raise self.served.gone()
        finish: Finish | None = reply.finish_reason
        parts = []
        if self._parsers:
            parser = self._parsers[choice]
            parts = parser.feed(reply.text)
            if finish is not None:
                parts = [*parts, *parser.finish()]
            if parser.calls:
                self._note_arguments(choice, parts)
                # A stop string or a loop can end a reply inside a call, which its client shouldn't then run.
                if finish == "stop" and _is_json("".join(self._last_arguments[choice])):
                    finish = "tool_calls"
        if finish is not None:
            del self._unfinished[choice]
        return Piece(choice, reply, parts, finish)

    def _note_arguments(self, choice: int, parts: list[Part]) -> None:
        for part in parts:
            if isinstance(part, Call):
                self._last_arguments[choice] = []
            elif isinstance(part, Arguments):
                self._last_arguments[choice].append(part.text)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
