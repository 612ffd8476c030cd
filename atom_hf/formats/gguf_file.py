"""Writes a model as GGUF for llama.cpp, and an Ollama Modelfile for it."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf import TokenType

from atom_hf.formats.llama import chat_template_of
from atom_hf.formats.pre_tokenizers import llama_cpp_name
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.generation import end_tokens
from atom_hf.modeling.prompts import leading_ids
from atom_hf.modeling.sampling import Sampling

BPE_EXTRAS = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")


def write_gguf(model: Any, tokenizer: Any, path: Path, precision: str) -> None:
    config, kind = model.config, Kind[precision.upper()]
    unusual = config.attention_bias or config.mlp_bias or config.hidden_act != "silu"
    if unusual or config.rope_parameters["rope_type"] != "default":
        raise AtomError("GGUF is written only for Llamas with SiLU, plain RoPE and no biases.")
    writer = gguf.GGUFWriter(path, "llama")
    _add_tokenizer(writer, model, tokenizer)
    writer.add_file_type(
        gguf.LlamaFileType[f"{'ALL' if kind == Kind.F32 else 'MOSTLY'}_{kind.name}"]
    )
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():  # a tied head is listed once
        values, stored = parameter.detach().float().numpy(), kind
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp's RoPE pairs neighbours
            halves = values.reshape(-1, 2, config.head_dim // 2, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if kind == Kind.Q4_0 and "proj" not in name:
            stored = Kind.Q8_0  # as llama.cpp's own quantiser spares the output matrix
        if values.shape[-1] % gguf.GGML_QUANT_SIZES[stored][0]:
            stored = Kind.F16
        stored = Kind.F32 if values.ndim == 1 else stored
        data = gguf.quantize(np.ascontiguousarray(values), stored)
        writer.add_tensor(str(names.get_name(name, [".weight"])), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: Any, model: Any, tokenizer: Any) -> None:
    parts, leading = json.loads(tokenizer.backend_tokenizer.to_str()), leading_ids(tokenizer)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_splitter(tokenizer, parts, leading))
    # Rows of the embedding that no token uses still need a name.
    tokens = [f"[PAD{index}]" for index in range(model.config.vocab_size)]
    kinds = [TokenType.UNUSED] * len(tokens)
    for token, index in parts["model"]["vocab"].items():
        tokens[index], kinds[index] = token, TokenType.NORMAL
    for added in parts["added_tokens"]:
        tokens[added["id"]] = added["content"]
        kinds[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in parts["model"]["merges"]])
    ends = end_tokens(model, tokenizer)
    writers = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token in zip(writers, ends, strict=False):
        add(token)
    writer.add_bos_token_id((leading or ends)[0])  # with which llama.cpp starts an empty prompt
    writer.add_add_bos_token(bool(leading))
    writer.add_add_eos_token(False)
    for role in ("pad", "unk"):
        if (token := getattr(tokenizer, f"{role}_token_id")) is not None:
            getattr(writer, f"add_{role}_token_id")(token)
    writer.add_chat_template(chat_template_of(tokenizer))


def _splitter(tokenizer: Any, parts: dict[str, Any], leading: list[int]) -> str:
    """llama.cpp's name for the pre-tokenizer, provided that it would give the same ids."""
    bpe, name = parts["model"], llama_cpp_name(tokenizer.backend_tokenizer.pre_tokenizer)
    picky = ("single_word", "lstrip", "rstrip")
    faults = {
        "is not a plain BPE": bpe["type"] != "BPE" or any(map(bpe.get, BPE_EXTRAS)),
        "has no merges": not bpe.get("merges"),
        "normalises its text": parts["normalizer"],
        "adds a space or splits text in its own way": not name,
        "puts several tokens before a text": len(leading) > 1,
        "strips around added tokens": any(t[key] for t in parts["added_tokens"] for key in picky),
    }
    if found := [fault for fault, holds in faults.items() if holds]:
        raise AtomError(
            f"llama.cpp would give other token ids, because this tokenizer {' and '.join(found)}. "
            "Use --format llama. Tokenizers from `atom-hf tokenizer` export to GGUF."
        )
    return str(name)


def modelfile(model: Any, tokenizer: Any, gguf_name: str) -> str:
    turn = [{"role": "user", "content": "\ue000"}]
    frame = tokenizer.apply_chat_template(
        turn, chat_template=chat_template_of(tokenizer), add_generation_prompt=True, tokenize=False
    )
    template = "{{ .Prompt }}".join(map(_go_text, frame.split("\ue000")))
    sampling = Sampling.resolve(model.generation_config, {})
    parameters = {
        "num_ctx": model.config.max_position_embeddings,
        "num_predict": sampling.max_new_tokens,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "repeat_penalty": sampling.repetition_penalty,
    }
    lines = [f"FROM ./{gguf_name}", f'TEMPLATE """{template}"""']
    return (
        "\n".join(lines + [f"PARAMETER {name} {value}" for name, value in parameters.items()])
        + "\n"
    )


def _go_text(text: str) -> str:
    """Text that neither a Go template nor the Modelfile's quotes take for their own."""
    return text.translate({ord("{"): "{{ `{` }}", ord('"'): '{{ `"` }}'})
