"""Reads the small text files of a model folder."""

import json
import os
from pathlib import Path
from typing import Any

from trelliq._errors import CheckpointError


def read_text(path: Path) -> str:
    """The file without a byte order mark, and with its line ends as "\\n"."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CheckpointError(f"Can't read {path}: {error.strerror}. Check its permissions.") from None
    except UnicodeDecodeError as error:
        raise damaged(path, f"byte {error.start} is not UTF-8") from None
    if text.startswith("version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")
    return text


def read_object(path: Path) -> dict[str, Any]:
    """A JSON object, or an empty one if there is no such file."""
    if not os.path.isfile(path):
        return {}
    try:
        data = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from None
    if not isinstance(data, dict):
        raise damaged(path, "it isn't a JSON object")
    return data


def damaged(path: Path, reason: object) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {reason}. Download it again.")
