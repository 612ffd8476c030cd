"""Makes errors of the loading faults that transformers only warns about."""

import json
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

from .errors import AtomError

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def find_file(source: str | Path, name: str, **options: Any) -> Path | None:
    """One file of a folder or hub repository, downloaded if need be. None if there is none."""
    hub = {key: options[key] for key in HUB_OPTIONS if options.get(key) is not None}
    found = cached_file(source, name, _raise_exceptions_for_missing_entries=False, **hub)
    return Path(found) if found else None


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise AtomError(f"{path} is not valid JSON: {error}.") from error


def weight_files(source: str | Path, stem: str = "model", **options: Any) -> list[Path]:
    """The checkpoint's safetensors files, each checked to be whole."""
    names = [f"{stem}.safetensors"]
    if not find_file(source, names[0], **options) and (
        index := find_file(source, f"{names[0]}.index.json", **options)
    ):
        names = sorted(set(read_json(index)["weight_map"].values()))
    files = []
    for name in names:
        if not (file := find_file(source, name, **options)):
            raise AtomError(
                f"{source} has no {name}. Only safetensors weights are read: a pickle "
                "(.bin, .pt) can run code."
            )
        try:
            safe_open(file, "pt")
        except SafetensorError as error:
            message = f"{source}: {name} is truncated or damaged ({error}). Copy or fetch it again."
            raise AtomError(message) from error
        files.append(file)
    return files


def refuse_misfits(
    source: str | Path,
    missing: Iterable[str],
    extra: Iterable[str],
    misshapen: Iterable[tuple[str, Any, Any]],
) -> None:
    """Raises if any are given. A misshapen tensor is (name, stored shape, expected shape)."""
    faults = [f"missing tensor {name}" for name in sorted(missing)]
    faults += [f"extra tensor {name}" for name in sorted(extra)]
    faults += [f"{name} is {list(got)}, not {list(wanted)}" for name, got, wanted in misshapen]
    if faults:
        more = f"; and {len(faults) - 8} more" if len(faults) > 8 else ""
        raise AtomError(f"{source} does not fit its config.json: {'; '.join(faults[:8])}{more}.")


def load_strictly(from_pretrained: Callable[..., Any], source: Any, **options: Any) -> Any:
    """Calls a stock `from_pretrained`, and refuses any result that is not exactly the files'."""
    if source is not None:
        weight_files(source, **options)
    wants_report = options.get("output_loading_info")
    # The stock report says that misfits were initialised at random, which is untrue here.
    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(_is_error)
    try:
        strict = {"output_loading_info": True, "ignore_mismatched_sizes": True}
        model, report = from_pretrained(source, **options | strict | {"use_safetensors": True})
    finally:
        logger.removeFilter(_is_error)
    refuse_misfits(
        source, report["missing_keys"], report["unexpected_keys"], report["mismatched_keys"]
    )
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if head and model.config.tie_word_embeddings and head.weight is not embedding.weight:
        raise AtomError(
            f"{source}: lm_head.weight differs from model.embed_tokens.weight, but config.json "
            "ties them. Set tie_word_embeddings to false if the head is meant to be separate."
        )
    return (model, report) if wants_report else model


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
