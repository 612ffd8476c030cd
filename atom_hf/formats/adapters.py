"""LoRA adapter folders, which remember exactly which weights they were trained on."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from atom_hf.files import digest_files
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.strict_loading import find_file, read_json, refuse_misfits, weight_files

BASE_RECORD = "base_model.json"
BASE_COPY = "base"  # where a run folder keeps a base model that may not outlive it


def record_base(folder: Path, weights_digest: str) -> None:
    (folder / BASE_RECORD).write_text(json.dumps({"sha256": weights_digest}))


def find_base(source: str, adapter_config: dict[str, Any]) -> str:
    folder = Path(source)
    run = folder.resolve().parent if folder.name.startswith("checkpoint-") else folder
    if (run / BASE_COPY / "config.json").exists():
        return str(run / BASE_COPY)
    return str(adapter_config["base_model_name_or_path"])


def check_base(source: str, base: str, base_options: dict[str, Any], **options: Any) -> None:
    record = find_file(source, BASE_RECORD, **options)
    if record and read_json(record)["sha256"] != digest_files(weight_files(base, **base_options)):
        raise AtomError(
            f"{base} no longer holds the weights that the adapter {source} was trained on. "
            "Point base_model_name_or_path in its adapter_config.json at those weights."
        )


def attach_adapter(model: Any, source: str, config_file: Path, **options: Any) -> Any:
    import peft  # slow to import, and most loads do not need it

    config = peft.PeftConfig.from_pretrained(str(config_file.parent))
    config.base_model_name_or_path = model.name_or_path
    model = peft.get_peft_model(model, config)
    stored = load_file(weight_files(source, "adapter_model", **options)[0])
    wanted = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    misshapen = [
        (name, stored[name].shape, tensor.shape)
        for name, tensor in wanted.items()
        if name in stored and stored[name].shape != tensor.shape
    ]
    refuse_misfits(source, wanted.keys() - stored, stored.keys() - wanted, misshapen)
    peft.set_peft_model_state_dict(model, stored)
    return model.eval()


def merge_adapter(model: Any) -> Any:
    """The plain model, with its adapter (if it has one) folded into the weights."""
    return model.merge_and_unload() if hasattr(model, "merge_and_unload") else model
