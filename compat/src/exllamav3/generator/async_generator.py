"""Jobs in an event loop, which the engine wakes: no thread or task polls."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from exllamav3 import _arrays
from exllamav3.generator._events import Event
from exllamav3.generator.generator import Generator
from exllamav3.generator.job import Job

_CANCELLED = object()


class AsyncGenerator:
    """Takes the arguments of `Generator`. It serves one event loop at a time."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.generator = Generator(*args, **kwargs)
        self.jobs: dict[Job, AsyncJob] = {}
        self.error: Exception | None = None
        """Always None: a failure ends only its own job."""
        self._table = self.generator._jobs
        self._table.on_removed = self._removed
        self._loop: asyncio.AbstractEventLoop | None = None  # While it has jobs.
        self._closed = False

    def enqueue(self, job: AsyncJob) -> None:
        """An AsyncJob does this itself."""
        if self._closed:
            raise RuntimeError("This generator is closed. Make a new one.")
        loop = asyncio.get_running_loop()
        if self._loop is not loop and self._loop is not None and self._loop.is_running():
            raise RuntimeError("This generator has jobs in another event loop. Give each loop its own.")
        self.jobs[job.job] = job
        try:
            if self._loop is not loop:
                loop.add_reader(self._table.waker.fileno(), self._deliver)
                self._loop = loop
            self.generator.enqueue(job.job)
        except BaseException:
            self._release(job.job)
            raise

    async def cancel(self, job: AsyncJob) -> None:
        self.generator.cancel(job.job)
        job._end(None)  # One that has finished may still have events in its queue.

    async def close(self) -> None:
        """Cancels every job."""
        self._closed = True
        self.generator.clear_queue()

    def _deliver(self) -> None:
        for event in self._table.read():
            if (job := self.jobs.get(event["job"])) is not None:
                job.queue.put_nowait(event)
                if event["eos"]:
                    self._release(job.job)

    def _removed(self, job: Job, failure: Exception | None) -> None:
        if (loop := self._loop) is None or (owner := self.jobs.get(job)) is None:
            return

        def end() -> None:
            self._release(job)
            owner._end(failure)

        with contextlib.suppress(RuntimeError):  # This thread runs no loop.
            if asyncio.get_running_loop() is loop:
                end()
                return
        owner.cancelled = failure is None
        with contextlib.suppress(RuntimeError):  # The loop has closed, and nothing waits.
            loop.call_soon_threadsafe(end)

    def _release(self, job: Job) -> None:
        self.jobs.pop(job, None)
        if not self.jobs and self._loop is not None:
            self._loop.remove_reader(self._table.waker.fileno())
            self._loop = None


class AsyncJob:
    """Takes the arguments of `Job`, and starts at once. `async for` gives its events, up to the eos event.

    Attributes:
        queue: What hasn't been read: events, an exception if it failed, or any other object once it is cancelled.
    """

    def __init__(self, generator: AsyncGenerator, *args: Any, **kwargs: Any) -> None:
        self.generator = generator
        self.job = Job(*args, **kwargs)
        self.queue: asyncio.Queue[object] = asyncio.Queue()
        self.cancelled = False
        generator.enqueue(self)

    async def __aiter__(self) -> AsyncIterator[Event]:
        while not self.cancelled:
            item = await self.queue.get()
            if isinstance(item, Exception):
                raise item
            if self.cancelled or not isinstance(item, dict):
                return
            yield item
            if item["eos"]:
                return

    def constrain_output_now(self, output: str | _arrays.Array) -> None:
        self.job.constrain_output_now(output)

    async def cancel(self) -> None:
        """Ends the job and its iteration, and drops the events that haven't been read."""
        await self.generator.cancel(self)

    def _end(self, failure: Exception | None) -> None:
        if failure is None:
            self.cancelled = True
            while not self.queue.empty():
                self.queue.get_nowait()
        self.queue.put_nowait(_CANCELLED if failure is None else failure)
