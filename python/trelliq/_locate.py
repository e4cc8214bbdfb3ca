"""From what the user calls a model to a folder."""

import os
import re
from pathlib import Path

from trelliq import _checks
from trelliq._errors import ArgumentError, CheckpointError

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>.+))?", re.ASCII)


def locate(model: object, revision: str | None, *, progress: bool) -> Path:
    """The folder of a path, or of a Hub id once it is downloaded. A path that exists wins."""
    name = os.fspath(model) if isinstance(model, os.PathLike) else model
    if not isinstance(name, str) or not name or "\0" in name:
        raise _checks.invalid("The model", "a folder or a Hub id such as 'owner/name'", model)
    if revision is not None and not _checks.text("revision", revision):
        raise _checks.invalid("revision", "a branch, a tag or a commit", revision)

    path = os.path.expanduser(name)
    if os.path.exists(path):
        if revision is not None:
            raise ArgumentError(f"{name} is a local path, and a revision only applies to a Hub id. Leave it out.")
        return Path(path)

    hub_id = _HUB_ID.fullmatch(name) if isinstance(model, str) else None
    if hub_id is None:
        raise CheckpointError(f"The folder {name!r} doesn't exist. Check the path, or give a Hub id as 'owner/name'.")
    if revision is not None and hub_id["revision"] not in (None, revision):
        raise ArgumentError(f"{name} names one revision, and the revision option another ({revision}). Give one.")

    from trelliq import _hub  # huggingface_hub is slow to import, and a local model doesn't need it.

    return _hub.fetch(hub_id["repo"], _checks.text("revision", revision or hub_id["revision"] or "main"), progress)
