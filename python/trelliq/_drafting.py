"""From what the user asks to draft with to the engine's settings."""

import os
from dataclasses import dataclass
from pathlib import Path

from trelliq import _checks, _core
from trelliq._errors import CheckpointError
from trelliq._locate import locate

_NAMED = {
    "auto": _core.Drafter.auto,
    "off": _core.Drafter.off,
    "mtp": _core.Drafter.mtp,
    "ngram": _core.Drafter.ngram,
}
_CHOICES = '"auto", "off", "mtp", "ngram", or the folder or Hub id of a small model'


@dataclass(frozen=True)
class Drafting:
    drafter: _core.Drafter
    folder: Path | None = None


def drafting_for(draft: object, *, progress: bool) -> Drafting:
    """Downloads a draft model if it must. The names win over folders that are called the same."""
    if draft is None or draft is False:
        return Drafting(_core.Drafter.off)
    if isinstance(draft, str) and draft in _NAMED:
        return Drafting(_NAMED[draft])
    if not isinstance(draft, str | os.PathLike) or (
        isinstance(draft, str) and "/" not in draft and not os.path.exists(draft)
    ):
        raise _checks.invalid("draft", _CHOICES, draft)
    try:
        return Drafting(_core.Drafter.model, locate(draft, None, progress=progress))
    except CheckpointError as error:
        raise CheckpointError(f"For the draft model: {error}") from None


def engine_options(deterministic: bool, max_drafts: int | None = None, adaptive: bool = True) -> _core.EngineOptions:
    options = _core.EngineOptions()
    options.deterministic = _checks.flag("deterministic", deterministic)
    options.adaptive_drafts = _checks.flag("adaptive_drafts", adaptive)
    if max_drafts is not None:
        options.max_drafts = _checks.integer("max_drafts", max_drafts, 1, _core.MAX_DRAFTS)
    return options
