"""Writes a stock Llama folder, which versions 4 and 5 of transformers read alike."""

import json
from pathlib import Path

from tokenizers import Tokenizer, processors
from transformers import LlamaForCausalLM, PreTrainedTokenizerFast

from atom_hf.files import write_text
from atom_hf.formats.tokenizer_files import SPELLINGS
from atom_hf.modeling.prompts import leading_ids
from atom_hf.modeling.strict_loading import read_json
from atom_hf.prompt_formats import KEY, chat_template_of, prompt_format
from atom_hf.task_record import LABELS, SCHEMA


def write_llama(model: LlamaForCausalLM, tokenizer: PreTrainedTokenizerFast, folder: Path) -> None:
    model.save_pretrained(folder)
    for code in folder.glob("*.py"):
        code.unlink()
    config, rope = read_json(folder / "config.json"), dict(model.config.rope_parameters)
    config.pop("auto_map", None)
    config |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    pad_token = tokenizer.pad_token or tokenizer.eos_token
    config["pad_token_id"] = tokenizer.convert_tokens_to_ids(pad_token)  # to classify a batch
    # Version 4 looks for RoPE's settings here, and silently takes its defaults otherwise.
    config["rope_theta"] = rope["rope_theta"]
    if rope["rope_type"] != "default":
        config["rope_scaling"] = rope
    _write_json(folder / "config.json", config)

    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    leading = [(backend.id_to_token(token), token) for token in leading_ids(tokenizer)]
    if len(tokenizer.encode("")) > len(leading):  # an appended end token would end every prompt
        single = [name for name, _ in leading] + ["$A"]
        backend.post_processor = processors.TemplateProcessing(single, special_tokens=leading)
    backend.save(str(folder / "tokenizer.json"))
    settings = {role: getattr(tokenizer, role) for role in SPELLINGS if getattr(tokenizer, role)}
    settings |= {
        "tokenizer_class": "PreTrainedTokenizerFast",  # both take tokenizer.json as it is
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": model.config.max_position_embeddings,
        "clean_up_tokenization_spaces": False,
        "pad_token": pad_token,
        "padding_side": "left",  # so that each prompt of a batch ends where generation starts
        KEY: prompt_format(tokenizer),
    }
    settings |= {key: kept for key in (LABELS, SCHEMA) if (kept := tokenizer.init_kwargs.get(key))}
    _write_json(folder / "tokenizer_config.json", settings)
    write_text(folder / "chat_template.jinja", chat_template_of(tokenizer))


def _write_json(path: Path, value: dict[str, object]) -> None:
    write_text(path, json.dumps(value, indent=2, sort_keys=True) + "\n")
