"""Waiting for requests in an event loop, with no thread for each. It is imported on use, as asyncio is slow to load."""

import asyncio
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import TypeVar

from trelliq import _core
from trelliq._media import encoder
from trelliq._reply import Reply, Running

_Result = TypeVar("_Result")


async def to_thread(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Cancelling the task also stops the thread's work on pictures."""
    interruption = _core.Interruption()

    def run() -> _Result:
        encoder.interruption.set(interruption)  # In the thread's own copy of the context.
        return function(*arguments)

    try:
        return await asyncio.to_thread(run)
    finally:
        interruption.request()


class _Waiters:
    """The futures that one loop is waiting on."""

    def __init__(self) -> None:
        self._waker = _core.Waker()
        self._keys = itertools.count()
        self._futures: dict[int, asyncio.Future[None]] = {}

    async def wait(
        self, loop: asyncio.AbstractEventLoop, generations: Iterable[_core.Generation], at_end: bool
    ) -> None:
        if not self._futures:
            loop.add_reader(self._waker.fileno(), self._wake)
        key = next(self._keys)
        future = self._futures[key] = loop.create_future()
        try:
            for generation in generations:
                generation.wake(self._waker, key, at_end)
            await future
        finally:
            del self._futures[key]
            if not self._futures:
                loop.remove_reader(self._waker.fileno())

    def _wake(self) -> None:
        for key in self._waker.take():
            if (future := self._futures.get(key)) is not None and not future.done():
                future.set_result(None)


_waiters: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Waiters] = weakref.WeakKeyDictionary()


async def wait(*generations: _core.Generation, at_end: bool) -> None:
    """Until one of them has an event, or with `at_end` its last."""
    loop = asyncio.get_running_loop()
    if loop not in _waiters:
        _waiters[loop] = _Waiters()
    await _waiters[loop].wait(loop, generations, at_end)


async def next_piece(running: Running) -> Reply | None:
    await wait(running.generation, at_end=False)
    return running.next_piece()


async def complete(batch: list[Running]) -> list[Reply]:
    replies = []
    try:
        for running in batch:
            await wait(running.generation, at_end=True)
            replies.append(running.finish())
    finally:
        for running in batch:
            running.cancel()
    return replies
