"""The jobs that one reader has in the engine."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from trelliq import Error, _core

if TYPE_CHECKING:
    from exllamav3.generator._events import Event, Translator
    from exllamav3.generator.job import Job

# Callers hold a lock of their own while they wait, which those who enqueue and cancel need too.
_PATIENCE_MILLISECONDS = 20


class _Entry(NamedTuple):
    job: Job
    generation: _core.Generation
    translator: Translator


class JobTable:
    """Any thread may use it. A job's events stay in the engine until they are read, so removing it drops them all."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.waker = _core.Waker()
        self.on_removed: Callable[[Job, Exception | None], None] | None = None
        """Told, on any thread, of each job that leaves without an eos event. If set, `read` raises no job's failure."""
        self._entries: dict[int, _Entry] = {}
        self._keys: dict[Job, int] = {}
        self._next_key = itertools.count()
        self._ready: deque[int] = deque()

    def __len__(self) -> int:
        return len(self._entries)

    def count_started(self) -> int:
        with self.lock:
            return sum(entry.translator.started for entry in self._entries.values())

    def add(self, job: Job, generation: _core.Generation, translator: Translator) -> None:
        with self.lock:
            key = self._keys[job] = next(self._next_key)
            self._entries[key] = _Entry(job, generation, translator)
            job._generation = generation
            generation.wake(self.waker, key, False)

    def remove(self, job: Job, failure: Exception | None = None) -> None:
        with self.lock:
            if job in self._keys:
                self._forget(job).cancel()
                if self.on_removed is not None:
                    self.on_removed(job, failure)

    def clear(self) -> None:
        with self.lock:
            for job in list(self._keys):
                self.remove(job)

    def wait(self) -> None:
        """Sleeps, briefly, until there is something to read."""
        if self._entries and not self._ready:
            self.waker.wait(_PATIENCE_MILLISECONDS)

    def read(self) -> list[Event]:
        """The events that are ready. A job's failure is raised by a call that has none to lose."""
        events: list[Event] = []
        with self.lock:
            self._ready += self.waker.take()
            while self._ready:
                if (entry := self._entries.get(self._ready[0])) is not None:
                    try:
                        self._read(self._ready[0], entry, events)
                    except Error as error:
                        if events and self.on_removed is None:
                            break
                        failure = _cause(entry.job) or error
                        self.remove(entry.job, failure)
                        if self.on_removed is None:
                            raise failure from failure.__cause__
                self._ready.popleft()
        return events

    def _read(self, key: int, entry: _Entry, events: list[Event]) -> None:
        job, generation, translator = entry
        source = generation.poll()
        if source is None or (finish := source.finish) == "cancelled":
            self.remove(job)
            return
        translator.translate(source, events)
        if finish is None:
            generation.wake(self.waker, key, False)
        else:
            self._forget(job)

    def _forget(self, job: Job) -> _core.Generation:
        job._generation = None
        return self._entries.pop(self._keys.pop(job)).generation


def _cause(job: Job) -> Exception | None:
    """What one of its filters raised, in a form that can't pass for the end of an iteration or of the program."""
    raised = None if job._stack is None else job._stack.failure
    if raised is None or (isinstance(raised, Exception) and not isinstance(raised, StopIteration | StopAsyncIteration)):
        return raised
    failure = RuntimeError(f"A filter raised {type(raised).__name__}.")
    failure.__cause__ = raised
    return failure
