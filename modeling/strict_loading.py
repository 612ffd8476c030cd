"""Makes errors of the loading faults that transformers only warns about."""

import json
import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from .errors import AtomError


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise AtomError(f"{path} is not valid JSON: {error}.") from error


def weight_files(folder: str | Path, stem: str = "model") -> list[Path]:
    """The safetensors files of a local checkpoint."""
    files = [Path(folder, f"{stem}.safetensors")]
    index = Path(folder, f"{stem}.safetensors.index.json")
    if not files[0].exists() and index.exists():
        files = sorted({Path(folder, name) for name in read_json(index)["weight_map"].values()})
    if missing := [file.name for file in files if not file.exists()]:
        raise AtomError(
            f"{folder} has no {missing[0]}. Only safetensors weights are read: a pickle "
            "(.bin, .pt) can run code."
        )
    return files


def refuse_mismatched_tensors(
    source: str | Path | None,
    missing: Iterable[str],
    extra: Iterable[str],
    misshapen: Iterable[str | tuple[str, Sequence[int], Sequence[int]]],
) -> None:
    """Raises if any are given. A misshapen tensor is (name, stored shape, expected shape)."""
    faults = [f"missing tensor {name}" for name in sorted(missing)]
    faults += [f"extra tensor {name}" for name in sorted(extra)]
    for fault in misshapen:
        if isinstance(fault, str):  # transformers 4 reports the name alone
            faults.append(f"{fault} has another shape")
        else:
            faults.append(f"{fault[0]} is {list(fault[1])}, not {list(fault[2])}")
    if faults:
        more = f"; and {len(faults) - 8} more" if len(faults) > 8 else ""
        raise AtomError(f"{source} does not fit its config.json: {'; '.join(faults[:8])}{more}.")


def load_strictly(
    from_pretrained: Callable[..., Any], source: str | Path | None, **options: Any
) -> Any:
    """Calls a stock `from_pretrained`, and refuses any result that is not exactly the files'."""
    strict = {"output_loading_info": True, "ignore_mismatched_sizes": True, "use_safetensors": True}
    # The stock report says that misfits were initialised at random, which is untrue here.
    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(_is_error)
    try:
        model, report = from_pretrained(source, **options | strict)
    except SafetensorError as error:
        raise AtomError(f"{source}: its weights are truncated or damaged ({error}).") from error
    finally:
        logger.removeFilter(_is_error)
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    extra = set(report["unexpected_keys"]) - {"lm_head.weight"}  # a bare decoder leaves the head
    refuse_mismatched_tensors(source, report["missing_keys"], extra, report["mismatched_keys"])
    if head and model.config.tie_word_embeddings and head.weight is not embedding.weight:
        raise AtomError(
            f"{source}: lm_head.weight differs from model.embed_tokens.weight, but config.json "
            "ties them. Set tie_word_embeddings to false if the head is meant to be separate."
        )
    return (model, report) if options.get("output_loading_info") else model


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
