"""An engine's load, as plain data."""

import dataclasses

from trelliq import _core


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """Requests and pages now, and totals since loading. A page holds 64 tokens."""

    running: int
    waiting: int
    max_sequences: int
    """The most requests that run at once."""
    pages: int
    used_pages: int
    """By running requests. The others are free for the next."""
    cached_pages: int
    """Free pages that still hold a prefix."""
    host_pages: int
    used_host_pages: int
    snapshots: int
    """Of recurrent state: how many the host has room for."""
    used_snapshots: int
    steps: int
    preemptions: int
    restored_pages: int
    """From the host."""
    saved_snapshots: int
    restored_snapshots: int
    scheduling_seconds: float
    """The engine thread's time outside the backend, but for waiting."""


def stats_from(stats: _core.EngineStats) -> Stats:
    return Stats(**{field.name: getattr(stats, field.name) for field in dataclasses.fields(Stats)})
