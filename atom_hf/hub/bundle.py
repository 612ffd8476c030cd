"""Gathers what an upload may send, and proves that it works alone."""

import json
import logging
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from transformers import (
    GenerationConfig,
    LlamaForCausalLM,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)
from transformers.dynamic_module_utils import get_relative_import_files

from atom_hf.files import write_text
from atom_hf.formats.adapters import BASE_COPY, BASE_RECORD, find_base, merge_adapter
from atom_hf.formats.configs import is_standard, read_config
from atom_hf.formats.gguf_file import is_export_of, read_gguf, read_gguf_tokenizer
from atom_hf.formats.sources import BUNDLED, BUNDLED_FOLDER
from atom_hf.hub.card import CARD, CURVE, Run, write_card
from atom_hf.hub.card_edits import for_repo, stub_metadata, with_defaults
from atom_hf.loading import MODEL_FILES, load
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.generation import end_tokens, generate_text
from atom_hf.modeling.strict_loading import read_json, weight_files
from atom_hf.prompt_formats import KEY
from atom_hf.run_record import RECORD

logger = logging.getLogger(__name__)

ADAPTER = "adapter_config.json"
WEIGHTS_INDEX = "model.safetensors.index.json"
EXTRAS = ("LICENSE", CURVE, BASE_RECORD, "*.gguf", "Modelfile", "*.Modelfile")


@dataclass(frozen=True)
class Bundle:
    files: dict[str, Path]  # by name, without the card
    card: str
    is_card_short: bool  # whether it was written only now, from the model alone
    model: LlamaForCausalLM | None  # with any adapter merged; None if there are only GGUF files


def gather(
    source: Path, staging: Path, repo_id: str, base_model: str | None, offline: bool
) -> Bundle:
    """Copies the allowed files into an empty folder, runs the model from there, and adds a card."""
    has_weights = (source / ADAPTER).exists() or (source / "config.json").exists()
    try:
        for file in _allowed_files(source):
            shutil.copyfile(file, staging / file.name)
        if has_weights or not any(staging.glob("*.gguf")):
            model, tokenizer = _open_weights(source, staging, base_model, offline)
            if KEY not in tokenizer.init_kwargs and (source / RECORD).exists():
                # Format 1 has its prompt format only in the run's record, which is not sent.
                tokenizer = load(source, local_files_only=offline)[1]
                (staging / "chat_template.jinja").unlink(missing_ok=True)
                tokenizer.save_pretrained(staging)
        else:
            model, tokenizer = _open_gguf_files(staging)
        # Its own config may ask for what only `generate` does, such as beam search.
        model.generation_config = GenerationConfig(eos_token_id=end_tokens(model, tokenizer))
        generate_text(model, tokenizer, "Once upon a time", max_new_tokens=4)
        short_card = write_card(model, tokenizer, Run(), None if has_weights else staging)
        card = read_card(source / CARD) if (source / CARD).is_file() else ""
        if (stub := stub_metadata(card)) is not None:
            card = with_defaults(short_card, stub)
        card = with_defaults(card, {"base_model": base_model} if base_model else {})
        card = for_repo(card, repo_id)
    except (ValueError, SyntaxError) as error:
        reason = str(error).replace(str(staging), str(source))
        raise AtomError(f"Nothing was sent. {reason}") from error
    merged = merge_adapter(model) if has_weights else None
    for file in _stale_files(staging, merged):
        logger.warning(f"Leaving out {file.name}, which was not made from these weights.")
        file.unlink()
    files = {file.name: file for file in sorted(staging.iterdir())}
    return Bundle(files, card, stub is not None, merged)


def read_card(file: Path) -> str:
    return file.read_bytes().decode("utf-8-sig", "replace")


def _allowed_files(source: Path) -> list[Path]:
    if source.is_file():
        files = [source, source.with_suffix(".Modelfile")]
    else:
        files = [file for pattern in (*MODEL_FILES, *EXTRAS) for file in source.glob(pattern)]
        files += _code_of(source)
    return [file for file in files if file.is_file() and not file.name.startswith(".")]


def _code_of(source: Path) -> list[Path]:
    """The files that an Atom's config names, and those that they import."""
    if not (source / "config.json").exists():
        return []
    if not is_standard(config := read_config(source)):
        raise AtomError(f"{source} is not a standard folder. Run `atom-hf convert` on it first.")
    modules = {name.partition(".")[0] for name in config.get("auto_map", {}).values()}
    roots = [source / f"{module}.py" for module in modules]
    try:
        return [*roots, *(Path(file) for root in roots for file in get_relative_import_files(root))]
    except FileNotFoundError as error:
        raise AtomError(
            f"{error.filename} is missing. `atom-hf convert` writes it again."
        ) from error


def _stale_files(staging: Path, model: LlamaForCausalLM | None) -> list[Path]:
    """Weights that loading passes over, exports of other weights, and Modelfiles of those."""
    stale = []
    if model is not None:
        stem = "adapter_model" if (staging / ADAPTER).exists() else "model"
        used = [file.name for file in weight_files(staging, stem)]
        if used != [f"{stem}.safetensors"]:
            used.append(WEIGHTS_INDEX)
        stale += [file for file in staging.glob("*.safetensors*") if file.name not in used]
        stale += [file for file in staging.glob("*.gguf") if not is_export_of(file, model)]
    kept = {file.name for file in staging.glob("*.gguf") if file not in stale}
    for modelfile in staging.glob("*Modelfile"):
        named = re.search(r"^FROM +(.*\.gguf)", modelfile.read_text("utf-8", "replace"), re.M)
        if named and Path(named[1]).name not in kept:
            stale.append(modelfile)
    return stale


def _open_gguf_files(staging: Path) -> tuple[LlamaForCausalLM, PreTrainedTokenizerFast]:
    first, *others = sorted(staging.glob("*.gguf"))
    for file in others:
        read_gguf(file)  # which raises if it is damaged
    return read_gguf(first), read_gguf_tokenizer(first)


def _open_weights(
    source: Path, staging: Path, base_model: str | None, offline: bool
) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
    for code in staging.glob("*.py"):
        compile(code.read_bytes(), code.name, "exec")
    if not (staging / ADAPTER).exists():
        return load(staging)
    adapter = read_json(staging / ADAPTER)
    base = find_base(str(source), adapter)
    public_base = base_model or _public_name(base)

    def name_base(name: str) -> None:
        config = adapter | {"base_model_name_or_path": name}
        write_text(staging / ADAPTER, json.dumps(config, indent=2))

    name_base(base if offline else public_base)  # loading checks that it has the right weights
    loaded = load(staging, local_files_only=offline)
    name_base(public_base)
    return loaded


def _public_name(base: str) -> str:
    """The name by which others can get an adapter's base model."""
    if not Path(base).exists():
        return base
    ours, theirs = (weight_files(folder)[0] for folder in (BUNDLED_FOLDER, base))
    if Path(base).name == BASE_COPY and ours.read_bytes() == theirs.read_bytes():
        return BUNDLED
    raise AtomError(
        "This adapter's base model is on this machine only. Upload that and pass --base_model "
        "OWNER/NAME, or merge the two with `atom-hf convert`."
    )
