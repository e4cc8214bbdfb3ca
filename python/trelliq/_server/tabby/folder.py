"""The models folder, which is all that clients can load from or download to."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from trelliq._errors import HubError
from trelliq._server.errors import Refusal

_MAX_DEPTH = 3  # As in owner/model/4.0bpw.


class ModelsFolder:
    def __init__(self, root: Path | None) -> None:
        if root is None:
            raise Refusal(400, "The server has no models folder. Start it with --models-dir.", code="no_models_folder")
        self._root = root.resolve()

    def names(self) -> list[str]:
        return [path.relative_to(self._root).as_posix() for path in self._models_in(self._root, _MAX_DEPTH)]

    def model(self, name: str, param: str) -> Path:
        path = self._inside(name, param)
        if not os.path.isfile(path / "config.json"):
            message = f"The models folder has no model {name!r}. GET /v1/model/list with the admin key lists them."
            raise Refusal(400, message, param=param, code="model_not_found")
        return path

    def download(self, repo: str, revision: str, name: str, token: str | None) -> Path:
        """The folder appears only when it is whole."""
        from trelliq import _hub

        target = self._inside(name, "folder_name")
        if os.path.lexists(target):
            raise Refusal(
                400, f"The models folder has {name!r} already. Give another folder_name.", param="folder_name"
            )
        try:
            # The Hub's client resumes from a cache, and one beside the target lets its files be moved, not copied.
            cache = self._root / ".downloads"
            snapshot = _hub.fetch(repo, revision, False, token, cache)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                staged = Path(scratch, "model")
                staged.mkdir()
                for file in snapshot.iterdir():
                    _link_or_copy(file.resolve(), staged / file.name)
                target.parent.mkdir(parents=True, exist_ok=True)
                staged.rename(target)
            shutil.rmtree(snapshot.parents[1])
        except OSError as error:
            raise HubError(f"Can't save {repo} in the models folder: {error.strerror}. Check its room.") from None
        return target

    def _inside(self, name: str, param: str) -> Path:
        parts = PurePosixPath(name).parts
        if parts and name.isprintable() and not any(part.startswith((".", "/")) for part in parts):
            path = Path(os.path.realpath(self._root / name))
            if self._root in path.parents:
                return path
        message = f"{param} must name a folder inside the models folder, and not by way of a link that leads out of it."
        raise Refusal(400, message, param=param, code="outside_models_folder")

    def _models_in(self, folder: Path, depth: int) -> Iterator[Path]:
        try:
            entries = sorted(folder.iterdir())
        except OSError:
            return
        for path in entries:
            if path.name.startswith(".") or self._root not in Path(os.path.realpath(path)).parents:
                continue
            if os.path.isfile(path / "config.json"):
                yield path
            elif depth > 1:
                yield from self._models_in(path, depth - 1)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
