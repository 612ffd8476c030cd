"""The folder in which prepared data is kept."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from huggingface_hub.constants import HF_HOME

from atom_hf import json_text, prompt_formats, text_encoding
from atom_hf.files import digest, digest_files, new_folder
from atom_hf.modeling import prompts


def cache_root() -> Path:
    root = Path(os.environ.get("ATOM_HF_CACHE") or Path(HF_HOME, "atom-hf"))
    root.mkdir(parents=True, exist_ok=True)
    return root


def cached(name: str, key: object, build: Callable[[Path], None]) -> Path:
    """A cache folder, built by one process if it is absent. A change of this code rebuilds it."""
    here = Path(__file__).resolve().parent
    shared = (json_text, prompt_formats, prompts, text_encoding)
    code = [*sorted(here.glob("*.py")), *(Path(str(module.__file__)) for module in shared)]
    folder = cache_root() / f"{name}-{digest(key, digest_files(code))[:24]}"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            for abandoned in folder.parent.glob(f".{folder.name}.*.partial"):
                shutil.rmtree(abandoned)
            with new_folder(folder) as staging:
                build(staging)
    return folder
