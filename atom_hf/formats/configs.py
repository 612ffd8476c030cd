"""Reads a model folder's config and tensor listing, and tells its layout from them."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from atom_hf.formats.sources import BUNDLED, BUNDLED_FOLDER, locate
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.strict_loading import read_json, weight_files

if TYPE_CHECKING:
    from transformers import GenerationConfig

__all__ = ["BUNDLED", "BUNDLED_FOLDER", "locate"]

LLAMA_TENSOR = re.compile(r"(model\.)?layers\.\d+\.self_attn\.q_proj\.")


@dataclass(frozen=True)
class ModelFolder:
    """What a local folder says about its model, read once."""

    path: Path
    config: dict[str, Any]
    weights: list[Path]
    shapes: dict[str, list[int]]  # by tensor name

    @classmethod
    def open(cls, path: str | Path) -> ModelFolder:
        config, weights = read_config(path), weight_files(path)
        shapes = {name: shape for file in weights for name, shape in read_shapes(file).items()}
        return cls(Path(path), config, weights, shapes)

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def is_stock(self) -> bool:
        """Whether both the config and the tensors have Llama's names."""
        return is_standard(self.config) and any(map(LLAMA_TENSOR.match, self.shapes))


def read_config(folder: str | Path) -> dict[str, Any]:
    if not (file := Path(folder, "config.json")).is_file():
        raise AtomError(f"{folder} has no config.json, so it is not a model.")
    if not isinstance(config := read_json(file), dict):
        raise AtomError(f"{folder}: config.json does not hold an object.")
    return config


def read_shapes(file: Path) -> dict[str, list[int]]:
    try:
        with safe_open(file, "np") as tensors:
            return {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118
    except SafetensorError as error:
        message = f"{file} is truncated or damaged ({error}). Copy or fetch it again."
        raise AtomError(message) from error


def is_standard(config: dict[str, Any]) -> bool:
    """Whether the config is an Atom's or a Llama's, and names no one else's code."""
    code = config.get("auto_map", {}).get("AutoModelForCausalLM", "modeling_atom.")
    known = config.get("model_type") in ("atom", "llama") and "modeling_atom." in code
    return known and "hidden_size" in config


def story_generation_config(end_id: int) -> GenerationConfig:
    """The sampling settings of the Atom card."""
    from transformers import GenerationConfig

    settings = {"do_sample": True, "temperature": 0.7, "top_k": 50, "max_new_tokens": 400}
    return GenerationConfig(**settings, eos_token_id=end_id, pad_token_id=end_id)
