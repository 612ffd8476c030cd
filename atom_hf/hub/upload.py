"""Sends a model to the hub as one commit, so that a failed upload changes nothing."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    ModelInfo,
    get_token,
)
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils import HFValidationError, validate_repo_id

from atom_hf.formats.gguf_file import is_export_of
from atom_hf.formats.sources import locate
from atom_hf.hub.bundle import ADAPTER, WEIGHTS_INDEX, Bundle, gather, read_card
from atom_hf.hub.card import CARD, CURVE, unedited_text
from atom_hf.hub.card_edits import stub_metadata, with_defaults
from atom_hf.loading import MODEL_FILES
from atom_hf.model_source import ModelSource, stored_model
from atom_hf.modeling.errors import AtomError

logger = logging.getLogger(__name__)

# Left in a repository by one kind of model, each would be loaded in place of another kind.
KIND_MARKERS = {ADAPTER, "model.safetensors", WEIGHTS_INDEX}


@dataclass(frozen=True)
class UploadResult:
    """What was sent or, in a dry run, would be."""

    url: str
    files: Mapping[str, int]  # each name, with its size in bytes
    card: str | None  # None if the repository keeps the card that it had


def upload(
    source: ModelSource,
    repo_id: str,
    *,
    public: bool = False,
    dry_run: bool = False,
    base_model: str | None = None,
) -> UploadResult:
    """Sends a local model, adapter or export to a repository, which is private unless `public`.

    A dry run makes every check that needs no network. For an adapter of a local model,
    `base_model` is a repo id with the same base weights.
    """
    for name in [repo_id, base_model] if base_model else [repo_id]:
        _check_repo_id(name)
    if base_model and Path(base_model).exists():
        raise AtomError(
            f"--base_model {base_model} is a local folder. Give its repo id on the hub."
        )
    if not dry_run and not get_token():
        raise AtomError("No hub token. Run `hf auth login`, or set HF_TOKEN to one that can write.")
    api = HfApi()
    with stored_model(source) as place, TemporaryDirectory(prefix="atom-hf-") as staging:
        if not (folder := Path(locate(place, local_files_only=True))).exists():
            raise AtomError(f"{place} does not exist. Give a model's folder.")
        bundle = gather(folder, Path(staging), repo_id, base_model, offline=dry_run)
        if public:
            logger.warning(
                "Anyone can download a public model, and weights can recite their training text."
            )
        if dry_run:
            return _result(api, repo_id, bundle.files, bundle.card)
        try:
            with _repository(api, repo_id, public) as repo:
                return _send(api, repo, bundle)
        except AtomError:
            raise
        except Exception as error:  # the client's and its transport's errors share no base
            raise AtomError(f"The upload to {repo_id} failed{_cause(error)}") from error


def _check_repo_id(name: str) -> None:
    try:
        validate_repo_id(name)
        if "/" in name:
            return
    except HFValidationError:
        pass
    raise AtomError(f"{name} is not a repo id. Write it as OWNER/NAME.")


@contextmanager
def _repository(api: HfApi, repo_id: str, public: bool) -> Iterator[ModelInfo]:
    """The repository as it stands. One that is made here is deleted again if the block fails."""
    try:
        repo = api.model_info(repo_id)
    except RepositoryNotFoundError:
        api.create_repo(repo_id, private=not public)
    else:
        if not repo.private and not public:
            raise AtomError(f"{repo_id} exists and is public. Pass --public to upload to it.")
        yield repo
        return
    try:
        yield ModelInfo(id=repo_id, private=not public)
    except BaseException:
        try:
            api.delete_repo(repo_id)
        except Exception:  # the first fault is the one to raise
            logger.warning(f"The new repository {repo_id} could not be removed, and is empty.")
        raise


def _send(api: HfApi, repo: ModelInfo, bundle: Bundle) -> UploadResult:
    files = dict(bundle.files)
    remote = {sibling.rfilename for sibling in repo.siblings or ()}
    staying = remote - files.keys()
    card: str | None = bundle.card
    with TemporaryDirectory(prefix="atom-hf-") as downloads:

        def download(name: str) -> Path:
            return Path(api.hf_hub_download(repo.id, name, local_dir=downloads))

        if bundle.model is not None:
            if other_kind := staying & KIND_MARKERS:
                raise AtomError(
                    f"{repo.id} holds another kind of model ({min(other_kind)}). Use a new repo id."
                )
            for name in sorted(staying):
                if name.endswith(".gguf") and not is_export_of(download(name), bundle.model):
                    raise AtomError(
                        f"{repo.id} holds {name}, which is not an export of these weights. Remove "
                        f"it with `hf repos delete-files {repo.id} {name}`, or use a new repo id."
                    )
        if CARD in remote:
            card = _card_to_send(bundle, read_card(download(CARD)), bool(staying & KIND_MARKERS))
    if card is None and CURVE in remote:  # it belongs to the card that stays
        files.pop(CURVE, None)
    operations: list[CommitOperation] = [CommitOperationAdd(*item) for item in files.items()]
    if bundle.model is not None:  # an earlier model's chat template, say, would load with this one
        operations += map(CommitOperationDelete, sorted(staying.intersection(MODEL_FILES)))
    if card is not None:
        operations.append(CommitOperationAdd(CARD, card.encode()))
    api.create_commit(repo.id, operations, commit_message="Upload with atom-hf")
    if repo.private:
        logger.info(f"{repo.id} is private. Its settings page on the hub can make it public.")
    return _result(api, repo.id, files, card)


def _card_to_send(bundle: Bundle, remote_card: str, joins_a_model: bool) -> str | None:
    """The card to send to a repository that has a README, or None to keep that one."""
    if unedited_text(bundle.card) is None:  # the user's own
        return bundle.card
    if (stub := stub_metadata(remote_card)) is not None:
        return with_defaults(bundle.card, stub)
    # A short card says less than any that is there, and a GGUF file's only tells of itself.
    if bundle.is_card_short or joins_a_model:
        return None
    if unedited_text(remote_card) is None:
        logger.info("Keeping the card that was edited on the hub. Its figures may be out of date.")
        return None
    return bundle.card


def _result(api: HfApi, repo_id: str, files: dict[str, Path], card: str | None) -> UploadResult:
    sizes = {name: file.stat().st_size for name, file in files.items()}
    if card is not None:
        sizes[CARD] = len(card.encode())
    return UploadResult(f"{api.endpoint}/{repo_id}", dict(sorted(sizes.items())), card)


def _cause(error: BaseException) -> str:
    """The reason and what to do. The client wraps some of the hub's answers in other errors."""
    answer: BaseException | None = error
    while answer and not isinstance(answer, HfHubHTTPError):
        answer = answer.__cause__
    again = "and run the same command again: that is safe"
    if not isinstance(answer, HfHubHTTPError):
        advice = f"Check the connection, {again}"
    elif (status := answer.response.status_code) in (401, 403):
        advice = f"Check that the token may write there, {again}"
    elif status == 429 or status >= 500:
        advice = f"The hub is busy or down ({status}). Wait, {again}"
    else:
        advice = f"The hub refused it ({status}). Mend that, {again}"
    reason = getattr(error, "server_message", None) or str(error)
    return f" ({' '.join(reason.split())[:300]}). {advice}."
