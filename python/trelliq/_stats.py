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
    window_pages: int
    """This and the next four are the same for layers with a sliding window; 0 if there are none."""
    used_window_pages: int
    cached_window_pages: int
    host_window_pages: int
    used_host_window_pages: int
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
    tower_loaded: bool
    encoded_pictures: int
    """Runs of the tower: one for an image, or for a pair of a video's frames."""
    media_hits: int
    """Images and videos that needed none."""
    media_bytes: int
    """What the cache of their embeddings holds now."""


def stats_from(engine: _core.EngineStats, vision: _core.VisionStats) -> Stats:
    names = [field.name for field in dataclasses.fields(Stats)]
    return Stats(**{name: getattr(vision if hasattr(vision, name) else engine, name) for name in names})
