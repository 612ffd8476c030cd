"""Sends a model to the hub as one commit, so that a failed upload changes nothing."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import CommitOperationAdd, HfApi, constants, get_token
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils import HFValidationError, validate_repo_id
from tqdm import tqdm

from atom_hf.formats.configs import locate
from atom_hf.hub.bundle import ADAPTER, gather
from atom_hf.hub.card import CARD, CURVE, is_replaceable
from atom_hf.modeling.errors import AtomError

logger = logging.getLogger(__name__)

# Left in a repository by one kind of model, each would be loaded in place of another kind.
KIND_MARKERS = (ADAPTER, "model.safetensors", "model.safetensors.index.json")


def upload(
    model: str,
    repo_id: str,
    public: bool = False,
    dry_run: bool = False,
    base_model: str | None = None,
) -> str:
    """Returns the repository's address or, in a dry run, the list of files and the card."""
    for name in filter(None, (repo_id, base_model)):
        try:
            validate_repo_id(name if "/" in name else "")
        except HFValidationError:
            raise AtomError(f"{name} is not a repo id. Write it as OWNER/NAME.") from None
    if not (source := Path(locate(model, local_files_only=True))).exists():
        raise AtomError(f"{model} does not exist. Give a model's folder.")
    if base_model and Path(base_model).exists():
        raise AtomError(
            f"--base_model {base_model} is a local folder. Give its repo id on the hub."
        )
    if not dry_run and not get_token():
        raise AtomError("No hub token. Run `hf auth login`, or set HF_TOKEN to one that can write.")
    with TemporaryDirectory(prefix="atom-hf-") as staging:
        with _offline(dry_run):
            files = gather(source, Path(staging), repo_id, base_model, offline=dry_run)
        if dry_run:
            lines = [f"{tqdm.format_sizeof(f.stat().st_size, 'B'):>8}  {f.name}" for f in files]
            heading = f"Would send to {repo_id} ({'public' if public else 'private'}):"
            return "\n".join(
                [heading, *lines, "", Path(staging, CARD).read_text("utf-8", "replace")]
            )
        try:
            return _send(files, repo_id, public, has_card=(source / CARD).exists())
        except AtomError:
            raise
        except Exception as error:  # the client's and its transport's errors share no base
            status = getattr(getattr(error, "response", None), "status_code", None)
            mend = "that the token may write there" if status in (401, 403) else "the connection"
            reason = " ".join(str(error).split())[:300]
            raise AtomError(
                f"The upload to {repo_id} failed ({reason}). Check {mend}, and run the same "
                "command again: that is safe."
            ) from error


@contextmanager
def _offline(wanted: bool) -> Iterator[None]:
    before = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = before or wanted
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def _send(files: list[Path], repo_id: str, public: bool, has_card: bool) -> str:
    api = HfApi()
    try:
        existing = api.model_info(repo_id)
    except RepositoryNotFoundError:
        api.create_repo(repo_id, private=not public)
        existing = api.model_info(repo_id)
    if not existing.private and not public:
        raise AtomError(f"{repo_id} exists and is public. Pass --public to upload to it.")
    there = {sibling.rfilename for sibling in existing.siblings or ()}
    sent = {file.name: file for file in files}
    if sent.keys() & set(KIND_MARKERS) and (stale := there & set(KIND_MARKERS) - sent.keys()):
        raise AtomError(f"{repo_id} holds another kind of model ({min(stale)}). Use a new repo id.")
    if CARD in there and is_replaceable(sent[CARD]):
        # A short card says less than any that is there, and a GGUF file's only tells of itself.
        if not has_card or (there - sent.keys()) & set(KIND_MARKERS):
            del sent[CARD]
        elif not is_replaceable(Path(api.hf_hub_download(repo_id, CARD))):
            logger.info(
                "Keeping the card that was edited on the hub. Its figures may be out of date."
            )
            del sent[CARD]
    if CARD not in sent and CURVE in there:  # it belongs to the card that stays
        sent.pop(CURVE, None)
    operations = [CommitOperationAdd(name, file) for name, file in sent.items()]
    api.create_commit(repo_id, operations, commit_message="Upload with atom-hf")
    if existing.private:
        logger.info(f"{repo_id} is private. Its settings page on the hub can make it public.")
    return f"{api.endpoint}/{repo_id}"
