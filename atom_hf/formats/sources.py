"""Turns a model's name into one local folder. Nothing else in loading speaks to the hub."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from atom_hf.files import current_folder

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast

BUNDLED = "atom-mini"
BUNDLED_FOLDER = Path(__file__).parents[1] / BUNDLED
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
TOKENIZER_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
NEEDED_FILES = (
    *TOKENIZER_FILES,
    "generation_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "adapter_config.json",
    "adapter_model.safetensors",
    "base_model.json",
)


def is_local(source: str | Path) -> bool:
    return source == BUNDLED or Path(source).expanduser().exists()


def locate(
    source: str | Path, role: str = "", files: tuple[str, ...] = NEEDED_FILES, **options: Any
) -> str:
    """A local path. For a repo id: a snapshot of one commit, with each of `files` that it has.

    So a file that is not in the folder is not in the repository. Of the options, those in
    HUB_OPTIONS count.
    """
    path, subfolder = Path(source).expanduser(), options.get("subfolder") or ""
    if is_local(source):
        return str(current_folder(path / subfolder) if path.exists() else BUNDLED_FOLDER)
    from atom_hf.formats.download import download  # the hub's client is slow to import

    hub = {key: options[key] for key in HUB_OPTIONS if key != "subfolder" and key in options}
    return str(download(str(source), role, subfolder, files, hub))


def run_folder_of(folder: Path) -> Path:
    return folder.resolve().parent if folder.resolve().name.startswith("checkpoint-") else folder


def set_name(
    source: str | Path, *parts: PreTrainedModel | PreTrainedConfig | PreTrainedTokenizerFast
) -> None:
    """Names what came from a snapshot by its repo id, which cards and adapters then record."""
    if not is_local(source):
        for part in parts:
            part.name_or_path = str(source)
