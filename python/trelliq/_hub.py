"""Downloads from the Hugging Face Hub into a cache, by default its usual one."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

from trelliq import _core, _terminal
from trelliq._errors import CheckpointError, Error, HubError

# An unreachable Hub must not hold up a cached model for long.
_LISTING_TIMEOUT_SECONDS = 10


def fetch(repo: str, revision: str, progress: bool, token: str | None = None, cache: Path | None = None) -> Path:
    """The folder of a revision, downloaded if need be. If the Hub can't be asked, the cached copy serves."""
    try:
        listing = hub.HfApi(token=token).model_info(repo, revision=revision, timeout=_LISTING_TIMEOUT_SECONDS)
    except Exception as error:  # The HTTP client, and so its exceptions, changes between releases of the library.
        cached = _cached_folder(repo, revision, cache)
        if cached is not None and any(cached.glob("*.safetensors")):
            return cached
        raise _explain(error, repo, revision, token) from error

    names = [file.rfilename for file in listing.siblings or []]
    weights = _weight_files(names)
    if not weights or "config.json" not in names:
        raise _no_model(repo, revision, names, token)
    try:
        return _download(repo, revision, listing.sha or revision, _small_files(names), weights, progress, token, cache)
    except Error:
        raise
    except Exception as error:
        raise _explain(error, repo, revision, token) from error


def _small_files(names: Iterable[str]) -> list[str]:
    return [name for name in names if "/" not in name and name.endswith((".json", ".jinja"))]


def _weight_files(names: Iterable[str]) -> list[str]:
    # Mistral's repositories hold the weights twice; the consolidated copy has tensor names of its own.
    return [n for n in names if "/" not in n and n.endswith(".safetensors") and not n.startswith("consolidated")]


def _download(
    repo: str,
    revision: str,
    commit: str,
    small: list[str],
    weights: list[str],
    progress: bool,
    token: str | None,
    cache: Path | None,
) -> Path:
    def get(name: str, at: str = commit, *, bar: bool = False) -> Path:
        return Path(
            hub.hf_hub_download(
                repo, name, revision=at, token=token, cache_dir=cache, tqdm_class=_Bar if bar else _NoBar
            )
        )

    config = get("config.json")
    folder = config.parent
    missing = [name for name in weights if not (folder / name).exists()]
    if missing:
        _check_config(config, f"{repo}@{revision}")
    for name in small:
        get(name)
    # One at a time on this thread, so that Ctrl-C needn't wait for a pool's downloads to end.
    for index, name in enumerate(missing, 1):
        if progress:
            _terminal.note(f"Downloading {repo}: {name} ({index} of {len(missing)})")
        get(name, bar=progress and _terminal.stderr_is_terminal())
    if _cached_folder(repo, revision, cache) != folder:
        # Asking by name records the branch's commit for offline use. Coming last, it never records half a model.
        get("config.json", revision)
    return folder


def _check_config(config: Path, model: str) -> None:
    """Refuses an unknown family or quantization before any weights are downloaded."""
    try:
        _core.check_config(config)
    except CheckpointError as error:
        raise CheckpointError(str(error).replace(str(config.parent), model)) from None


def _cached_folder(repo: str, revision: str, cache: Path | None) -> Path | None:
    try:
        config = hub.try_to_load_from_cache(repo, "config.json", cache, revision)
    except (ValueError, OSError):
        return None
    return Path(config).parent if isinstance(config, str) else None


def _branch_advice(repo: str, revision: str, token: str | None) -> str:
    try:
        refs = hub.HfApi(token=token).list_repo_refs(repo)
        branches = sorted(ref.name for ref in refs.branches if ref.name != revision)
    except Exception:  # This only adds to another error, which must not be lost.
        return f"See the branches on the repository's page, and pick one as {repo}@BRANCH."
    if not branches:
        return "It has no other branches."
    return f"Its other branches are {', '.join(branches)}. Pick one, as in {repo}@{branches[0]}."


def _no_model(repo: str, revision: str, names: list[str], token: str | None) -> CheckpointError:
    if not _weight_files(names) and any(name.lower().endswith(".gguf") for name in names):
        return CheckpointError(
            f"{repo} holds GGUF files, which Trelliq doesn't run. Use an EXL3 or an unquantized version of the model."
        )
    lacking = "config.json" if _weight_files(names) else "model weights in .safetensors files"
    return CheckpointError(f"{repo} has no {lacking} at revision {revision!r}. {_branch_advice(repo, revision, token)}")


def _explain(error: Exception, repo: str, revision: str, token: str | None) -> HubError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return HubError(f"{repo} is gated. Ask for access on its page on the Hub, then {log_in}.")
    if isinstance(error, errors.RevisionNotFoundError):
        return HubError(f"{repo} has no revision {revision!r}. {_branch_advice(repo, revision, token)}")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (401, 403, 404):
        name = repo if revision == "main" else f"{repo}@{revision}"
        return HubError(
            f"{name} is neither a folder here nor a model that the Hub lets you read. "
            f"Check the spelling; for a private model, {log_in}."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return HubError(
            f"{repo} is not a folder here, its revision {revision!r} isn't in the Hub cache, and HF_HUB_OFFLINE is "
            "set. Check the spelling, or unset that to download it."
        )
    if isinstance(error, OSError) and (error.filename or error.strerror) and not isinstance(error, ConnectionError):
        return HubError(f"Can't save {repo} in the Hub cache: {error}. Make room, or set HF_HOME to another folder.")
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return HubError(
        f"{repo} is not a folder here, and it can't be downloaded from the Hub ({reason}). "
        "Check the spelling and the network, then try again."
    )


class _Bar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"leave": False})  # type: ignore[no-untyped-call]


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]
