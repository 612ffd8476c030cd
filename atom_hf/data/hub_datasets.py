"""Data sets on the Hugging Face hub."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from itertools import islice

from huggingface_hub import HfApi

from atom_hf.data.cache import cache_root
from atom_hf.data.folders import SPLITS
from atom_hf.data.readers import dataset_rows
from atom_hf.data.rows import Row
from atom_hf.files import digest, write_whole
from atom_hf.modeling.errors import AtomError

logger = logging.getLogger(__name__)

WAITS = (1, 2, 4, 8)  # seconds between attempts, while the hub is busy


def commit_of(repo: str, revision: str | None) -> str:
    if revision and re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    return _with_offline_fallback(
        repo, revision, lambda: str(HfApi().dataset_info(repo, revision=revision).sha)
    )


def evaluation_split(repo: str, wanted: tuple[str, ...], **options: object) -> str:
    """The first of the wanted splits that the data set has, by the name that it has there."""
    import datasets  # slow to import

    def ask() -> str:
        names = datasets.get_dataset_split_names(repo, options.pop("name", None), **options)
        fitting = (name for split in wanted for name in names if SPLITS.get(name) == split)
        return str(next(fitting, names[0]))

    return _with_offline_fallback(repo, [wanted, options.copy()], ask)


def hub_rows(repo: str, **options: object) -> Iterator[Row]:
    import datasets

    done = 0
    for wait in (*WAITS, None):
        try:
            for row in islice(
                dataset_rows(repo, datasets.load_dataset(repo, **options)), done, None
            ):
                yield row
                done += 1
            return
        except AtomError:
            raise
        except Exception as error:  # the client's and its transport's errors share no base
            _wait_or_raise(repo, error, wait)


def _with_offline_fallback(repo: str, question: object, ask: Callable[[], str]) -> str:
    """The hub's answer or, where it gives none, its last one: the tokens may be cached."""
    memo = cache_root() / f"hub-{digest(repo, question)[:24]}"
    for wait in (*WAITS, None):
        try:
            write_whole(memo, ask())
            break
        except Exception as error:
            if memo.exists() and _status(error) not in (401, 403, 404):
                logger.warning(f"The hub did not answer, so {repo} is taken as it last was.")
                break
            _wait_or_raise(repo, error, wait)
    return memo.read_text("utf-8")


def _status(error: BaseException | None) -> int | None:
    """Of the HTTP response behind an error, which `datasets` may have wrapped."""
    while error and getattr(error, "response", None) is None:
        error = error.__cause__ or error.__context__
    return error and error.response.status_code  # type: ignore[attr-defined,return-value]


def _wait_or_raise(repo: str, error: Exception, wait: int | None) -> None:
    status = _status(error) or 0
    is_busy = status == 429 or status >= 500
    if is_busy and wait is not None:
        return time.sleep(wait)
    reason = str(error).strip().partition("\n")[0]
    mend = f"The hub is busy ({status}): try later" if is_busy else "Check the name and connection"
    raise AtomError(
        f"{repo} is not a local path, and cannot be read as a hub data set ({reason}). {mend}."
    ) from error
