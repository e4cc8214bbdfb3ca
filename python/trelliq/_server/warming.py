"""Requests that only put their prompt in the cache."""

import dataclasses
from collections.abc import AsyncIterator
from typing import TypeAlias

from trelliq._options import Options
from trelliq._server.replies import Piece, Replies, Usage

ONLY_CACHING: Options = {"max_tokens": 1, "min_tokens": 0}
"""The engine doesn't compute a prompt of which no token is wanted."""


class Warming:
    """Reads as `Replies` does, without the token that `ONLY_CACHING` draws."""

    def __init__(self, replies: Replies) -> None:
        self.served = replies.served
        self._replies = replies

    async def __aiter__(self) -> AsyncIterator[Piece]:
        for piece in await self.gather():
            yield piece

    async def gather(self) -> list[Piece]:
        return [
            piece._replace(reply=dataclasses.replace(piece.reply, stop_string=None), parts=[], finish="length")
            for piece in await self._replies.gather()
        ]

    @property
    def usage(self) -> Usage:
        return dataclasses.replace(self._replies.usage, completion_tokens=0)


Answer: TypeAlias = Replies | Warming
