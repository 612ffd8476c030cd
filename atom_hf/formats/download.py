"""Fetches a model's files from the hub, whole and from one commit."""

from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, get_cached_repo_tree, snapshot_download
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    HfHubHTTPError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import validate_repo_id
from tqdm import tqdm

from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.strict_loading import read_json

INDEX = "model.safetensors.index.json"


def download(
    source: str, role: str, subfolder: str, files: tuple[str, ...], hub: dict[str, Any]
) -> Path:
    """`role` opens any error's message."""
    try:
        validate_repo_id(source)
    except HFValidationError:
        raise AtomError(f"{role}{source} does not exist, and is not a hub repo id.") from None
    if "/" in source and (parent := Path(source).parent).is_dir():  # "runs/bsae" is a typo
        raise AtomError(f"{role}{source} does not exist in the folder {parent}.")
    try:
        return _snapshot(source, subfolder, files, hub)
    except AtomError:
        raise
    except Exception as error:  # the transport's errors have no base that the client exports
        raise AtomError(f"{role}{source} {_explain(error)}") from error


def _snapshot(repo: str, subfolder: str, files: tuple[str, ...], hub: dict[str, Any]) -> Path:
    def fetch(names: list[str], **changes: str) -> Path:
        patterns = [Path(subfolder, name).as_posix() for name in names]
        settings: dict[str, Any] = hub | changes
        return Path(snapshot_download(repo, allow_patterns=patterns, tqdm_class=_Quiet, **settings))

    snapshot = fetch(list(files))
    _require_whole(repo, snapshot.name, hub)
    folder = snapshot / subfolder
    if INDEX not in files:
        return folder
    if (folder / INDEX).exists() and not (folder / "model.safetensors").exists():
        shards = set(read_json(folder / INDEX)["weight_map"].values())
        fetch(sorted(shards), revision=snapshot.name)
    config = (folder / "config.json").read_bytes() if (folder / "config.json").exists() else b""
    if b'"auto_map"' in config and b'"modeling_atom.' not in config:
        fetch(["*.py"], revision=snapshot.name)  # which only `convert --trust_remote_code` runs
    return folder


def _require_whole(repo: str, commit: str, hub: dict[str, Any]) -> None:
    """When the hub fails, the client falls back on the cache, and checks it against its listing.

    A copy that came file by file has no listing. It is used only if the hub is out of reach.
    """
    try:
        get_cached_repo_tree(repo, revision=commit, cache_dir=hub.get("cache_dir"))
    except CachedRepoTreeNotFoundError:
        if hub.get("local_files_only") or constants.HF_HUB_OFFLINE:
            return
        try:
            HfApi().model_info(repo, token=hub.get("token"))
        except HfHubHTTPError:
            raise
        except Exception:  # no connection
            return
        raise AtomError(f"The hub did not list the files of {repo}. Try again.") from None


def _explain(error: BaseException) -> str:
    while error.__cause__ and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    if isinstance(error, RepositoryNotFoundError):
        return (
            "is not a local path, and the hub gave no such model. Check the name and, for a "
            "private or gated model, run `hf auth login`."
        )
    if isinstance(error, RevisionNotFoundError):
        return "has no such revision on the hub."
    if isinstance(error, HfHubHTTPError):
        answer = error.response
        mend = "Try again later." if answer.status_code in (429, *range(500, 600)) else error
        return (
            f"could not be downloaded: the hub answered {answer.status_code} "
            f"{answer.reason_phrase} for {answer.url}. {mend}"
        )
    return (
        "is not a local path and has not been downloaded in full, and the hub is out of reach "
        f"({error}). Check the name and the connection."
    )


class _Quiet(tqdm):
    def __init__(self, *arguments: object, **options: object) -> None:
        super().__init__(*arguments, **options | {"disable": True})
