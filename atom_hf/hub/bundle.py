"""Gathers what an upload may send, and proves that it works alone."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.dynamic_module_utils import get_relative_import_files

from atom_hf.exporting import read_gguf
from atom_hf.formats.adapters import BASE_COPY, BASE_RECORD, find_base
from atom_hf.formats.configs import BUNDLED, BUNDLED_FOLDER, is_standard, read_config
from atom_hf.hub.card import CARD, CURVE, PLACEHOLDER, Run, stamped, unedited_text, write_card
from atom_hf.loading import MODEL_FILES, load
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.generation import generate_text
from atom_hf.modeling.strict_loading import read_json, weight_files

ADAPTER = "adapter_config.json"
EXTRAS = (CARD, "LICENSE", CURVE, BASE_RECORD, "*.gguf", "Modelfile", "*.Modelfile")


def gather(
    source: Path, staging: Path, repo_id: str, base_model: str | None, offline: bool
) -> list[Path]:
    """Copies the allowed files into an empty folder, with a card, and returns them."""
    if source.is_file():
        files = [source, *source.parent.glob(f"{source.stem}.Modelfile")]
    else:
        files = [file for pattern in (*MODEL_FILES, *EXTRAS) for file in source.glob(pattern)]
        files += _code_of(source)
    for file in files:
        if file.is_file() and not file.name.startswith("."):
            shutil.copyfile(file, staging / file.name)
    gguf_files = tuple(sorted(file.name for file in staging.glob("*.gguf")))
    try:
        model, tokenizer = _open(source, staging, gguf_files, base_model, offline)
        generate_text(model, tokenizer, "Once upon a time", max_new_tokens=4)
    except (ValueError, SyntaxError) as error:
        reason = str(error).replace(str(staging), str(source))
        raise AtomError(f"Nothing was sent. {reason}") from error
    card = staging / CARD
    if not card.exists():
        card.write_text(write_card(model, tokenizer, Run(), gguf_files), encoding="utf-8")
    if text := unedited_text(card.read_text("utf-8", "replace")):
        if base_model and "\nbase_model:" not in text:
            text = text.replace("---\n", f"---\nbase_model: {base_model}\n", 1)
        card.write_text(stamped(text.replace(PLACEHOLDER, repo_id)), encoding="utf-8")
    else:
        card.write_bytes(card.read_bytes().replace(PLACEHOLDER.encode(), repo_id.encode()))
    return sorted(staging.iterdir())


def _code_of(source: Path) -> list[Path]:
    """The files that an Atom's config names, and those that they import."""
    if not (source / "config.json").exists():
        return []
    if not is_standard(config := read_config(source)):
        raise AtomError(f"{source} is not a standard folder. Run `atom-hf convert` on it first.")
    roots = {
        source / f"{name.partition('.')[0]}.py" for name in config.get("auto_map", {}).values()
    }
    try:
        return [*roots, *(Path(file) for root in roots for file in get_relative_import_files(root))]
    except FileNotFoundError as error:
        raise AtomError(
            f"{error.filename} is missing. `atom-hf convert` writes it again."
        ) from error


def _open(
    source: Path, staging: Path, gguf_files: tuple[str, ...], base_model: str | None, offline: bool
) -> tuple[Any, Any]:
    for code in staging.glob("*.py"):
        compile(code.read_bytes(), code.name, "exec")
    if gguf_files:
        *_, model = (read_gguf(staging / name) for name in gguf_files)
        if not any((staging / name).exists() for name in (ADAPTER, "config.json")):
            return model, AutoTokenizer.from_pretrained(staging, gguf_file=gguf_files[-1])
    if not (staging / ADAPTER).exists():
        return load(staging)
    adapter = read_json(staging / ADAPTER)
    base = find_base(str(source), adapter)
    if not Path(base).exists():
        public = base_model or base
    elif not (public := base_model or _bundled_name(Path(base))):
        raise AtomError(
            "This adapter's base model is on this machine only. Upload that and pass --base_model "
            "OWNER/NAME, or merge the two with `atom-hf convert`."
        )

    def name_base(name: str) -> None:
        (staging / ADAPTER).write_text(
            json.dumps(adapter | {"base_model_name_or_path": name}, indent=2)
        )

    name_base(base if offline else public)  # which loading holds to the weights it was trained on
    loaded = load(staging, local_files_only=offline)
    name_base(public)
    return loaded


def _bundled_name(base: Path) -> str:
    ours, theirs = (weight_files(folder)[0] for folder in (BUNDLED_FOLDER, base))
    return BUNDLED if base.name == BASE_COPY and ours.read_bytes() == theirs.read_bytes() else ""
