"""LoRA adapter folders, which remember exactly which weights they were trained on."""

import json
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import GenerationConfig, PreTrainedModel

from atom_hf.files import digest_files
from atom_hf.formats.configs import read_shapes
from atom_hf.formats.sources import run_folder_of
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.strict_loading import read_json, refuse_mismatched_tensors, weight_files

BASE_RECORD = "base_model.json"
BASE_COPY = "base"  # where a run folder keeps a base model that may not outlive it
# peft stores these whole if it adapted them, or if tokens were added.
EMBEDDING = re.compile(r".*\.(embed_tokens|lm_head)(\.token_adapter)?(\.base_layer)?\.weight")


def record_base(folder: Path, weights_digest: str) -> None:
    (folder / BASE_RECORD).write_text(json.dumps({"sha256": weights_digest}))


def find_base(source: str | Path, adapter_config: dict[str, Any]) -> str:
    copy = run_folder_of(Path(source)) / BASE_COPY
    return str(
        copy if (copy / "config.json").exists() else adapter_config["base_model_name_or_path"]
    )


def check_base(folder: Path, base_folder: str, base_name: str) -> None:
    record = folder / BASE_RECORD
    if record.exists() and read_json(record)["sha256"] != digest_files(weight_files(base_folder)):
        raise AtomError(
            f"{base_name} no longer holds the weights that the adapter {folder} was trained on. "
            "Point base_model_name_or_path in its adapter_config.json at those weights."
        )


def attach_adapter(model: PreTrainedModel, folder: Path) -> PreTrainedModel:
    """A `PeftModel`, with the adapter's vocabulary size and generation config, if any."""
    import peft  # slow to import, and most loads do not need it

    file = weight_files(folder, "adapter_model")[0]
    shapes = read_shapes(file)
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
        if model.generation_config.eos_token_id is not None:
            model.config.eos_token_id = model.generation_config.eos_token_id
    config = peft.PeftConfig.from_pretrained(str(folder))
    config.base_model_name_or_path = model.name_or_path
    # What is drawn at random here is then overwritten. peft warns against merging into tied
    # embeddings, which `merge_adapter` sees to.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")
        if rows := [shape[0] for name, shape in shapes.items() if EMBEDDING.fullmatch(name)]:
            model.resize_token_embeddings(rows[0], mean_resizing=False)
        model = peft.get_peft_model(model, config)
    required = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    allowed = peft.get_peft_model_state_dict(model, save_embedding_layers=True)
    misshapen = [
        (name, shapes[name], tensor.shape)
        for name, tensor in allowed.items()
        if name in shapes and shapes[name] != list(tensor.shape)
    ]
    refuse_mismatched_tensors(folder, required.keys() - shapes, shapes.keys() - allowed, misshapen)
    peft.set_peft_model_state_dict(model, load_file(file))
    return model.eval()


def merge_adapter(model: PreTrainedModel) -> PreTrainedModel:
    """The plain model, with its adapter (if it has one) folded into the weights."""
    if not hasattr(model, "merge_and_unload"):
        return model
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    untouched = isinstance(embedding, nn.Embedding) and isinstance(head, nn.Linear)
    if untouched or not model.config.tie_word_embeddings:
        return model.merge_and_unload()
    # Merged into their shared matrix, a change to the embedding or the head would change both.
    for layer in head.modules():
        if isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
    model.config.tie_word_embeddings = False
    return model.merge_and_unload()
