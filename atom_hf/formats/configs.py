"""Finds a model's folder or repository, and tells its layout from its config."""

import re
from itertools import chain
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import HFValidationError, validate_repo_id
from safetensors import safe_open
from transformers import GenerationConfig

from atom_hf.files import current_folder
from atom_hf.modeling.configuration_atom import PUBLISHED_KEYS
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.strict_loading import find_file, read_json, weight_files

BUNDLED = "atom-mini"
BUNDLED_FOLDER = Path(__file__).parents[1] / BUNDLED


def locate(source: str | Path, role: str = "", **options: Any) -> str:
    """A local path or a well-formed repo id. With the hub out of reach, a repo's cached copy."""
    if (path := Path(source).expanduser()).exists():
        return str(current_folder(path))
    if source == BUNDLED:
        return str(BUNDLED_FOLDER)
    try:
        validate_repo_id(str(source))
    except HFValidationError:
        raise AtomError(f"{role}{source} does not exist, and is not a hub repo id.") from None
    if "/" in str(source) and path.parent.is_dir():  # "runs/bsae" is a mistyped folder
        raise AtomError(f"{role}{source} does not exist in the folder {path.parent}.")
    if options.get("local_files_only") or constants.HF_HUB_OFFLINE:
        return str(source)
    # Asked once here, because the client would retry for half a minute on each file.
    try:
        get_hf_file_metadata(hf_hub_url(str(source), "config.json"), token=options.get("token"))
    except HfHubHTTPError:
        pass  # the hub answered
    except Exception as error:  # the transport's errors have no base that the client exports
        return _cached_copy(str(source), role, error, options)
    return str(source)


def _cached_copy(repo: str, role: str, error: Exception, options: dict[str, Any]) -> str:
    folder = Path(options.get("subfolder") or "")
    for name in ("config.json", "adapter_config.json", "tokenizer.json"):
        place = (folder / name).as_posix(), options.get("cache_dir"), options.get("revision")
        if isinstance(file := try_to_load_from_cache(repo, *place), str):
            return str(Path(file).parents[len(folder.parts)])
    raise AtomError(
        f"{role}{repo} is not a local path and has not been downloaded, and the hub is out of "
        f"reach ({error}). Check the name and the connection."
    ) from error


def read_config(source: str | Path, **options: Any) -> dict[str, Any]:
    if not (file := find_file(source, "config.json", **options)):
        if Path(source).exists():
            raise AtomError(f"{source} has no config.json, so it is not a model.")
        raise AtomError(
            f"{source} is not a local path, and the hub gave no config.json for it. Check the "
            "name and, for a private or gated model, run `hf auth login`."
        )
    if not isinstance(config := read_json(file), dict):
        raise AtomError(f"{source}: config.json does not hold an object.")
    return config


def is_published(config: dict[str, Any]) -> bool:
    """Whether it is spelled as on the Atom card."""
    return "hidden_size" not in config and config.keys() >= PUBLISHED_KEYS.keys()


def is_standard(config: dict[str, Any]) -> bool:
    """Whether the config is an Atom's or a Llama's, and names no one else's code."""
    code = config.get("auto_map", {}).get("AutoModelForCausalLM", "modeling_atom.")
    known = config.get("model_type") in ("atom", "llama") and "modeling_atom." in code
    return known and "hidden_size" in config


def is_stock(source: str | Path, config: dict[str, Any], **options: Any) -> bool:
    """Whether the tensors have Llama's names too."""
    if not is_standard(config):
        return False
    listings = [safe_open(file, "pt").keys() for file in weight_files(source, **options)]
    names = chain.from_iterable(listings)
    return any(re.match(r"(model\.)?layers\.\d+\.self_attn\.q_proj\.", name) for name in names)


def story_generation_config(end_id: Any) -> GenerationConfig:
    """The sampling settings of the Atom card."""
    settings = {"do_sample": True, "temperature": 0.7, "top_k": 50, "max_new_tokens": 400}
    return GenerationConfig(**settings, eos_token_id=end_id, pad_token_id=end_id)
