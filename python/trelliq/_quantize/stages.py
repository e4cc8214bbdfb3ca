"""The progress of long work, with the time that is left."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from trelliq import _checks, _terminal

Report: TypeAlias = Callable[[str, int, int], object]
"""Is given a stage's name, and its work done and in all."""

_SECONDS_BETWEEN_LOG_LINES = 30
_SECONDS_BEFORE_AN_ESTIMATE = 2


@contextmanager
def reporting(progress: bool | Report) -> Iterator[Report]:
    """The caller's own function, or one that writes to standard error, or one that does nothing."""
    if callable(progress):
        yield progress
    elif not _checks.flag("progress", progress):
        yield lambda stage, done, total: None
    else:
        display = _Display(_terminal.stderr_is_terminal())
        try:
            yield display.show
        finally:
            display.erase()


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


class _Display:
    """A terminal has one line that changes. A log gets a line now and then, and both get one as a stage ends."""

    def __init__(self, on_terminal: bool) -> None:
        self._on_terminal = on_terminal
        self._stage = ""
        self._started = self._logged = 0.0
        self._first_done = 0
        self._ended = self._drawn = False

    def show(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        if stage != self._stage:
            self._stage, self._started, self._first_done, self._ended = stage, now, done, False
            # So that a log has its first estimate soon.
            self._logged = now - _SECONDS_BETWEEN_LOG_LINES + 2 * _SECONDS_BEFORE_AN_ESTIMATE
        if self._ended:
            return
        elapsed = now - self._started
        if done >= total:
            self._ended = True
            self.erase()
            _terminal.note(f"{stage}: done in {duration(elapsed)}")
            return
        line = f"{stage}: {100 * done // total}%"
        if done > self._first_done and elapsed > _SECONDS_BEFORE_AN_ESTIMATE:
            line += f", about {duration(elapsed * (total - done) / (done - self._first_done))} left"
        if self._on_terminal:
            self._drawn = True
            print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
        elif now - self._logged >= _SECONDS_BETWEEN_LOG_LINES:
            self._logged = now
            _terminal.note(line)

    def erase(self) -> None:
        if self._drawn:
            self._drawn = False
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
