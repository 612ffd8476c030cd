"""Writes a model as GGUF, for llama.cpp and Ollama, and reads such a file back."""

import json
from collections.abc import Iterator
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, TokenType
from transformers import AutoTokenizer, LlamaForCausalLM, PreTrainedTokenizerFast

from atom_hf.formats.pre_tokenizers import llama_cpp_name
from atom_hf.modeling.errors import AtomError
from atom_hf.modeling.generation import end_tokens
from atom_hf.modeling.prompts import leading_ids
from atom_hf.prompt_formats import KEY, chat_template_of, prompt_format

BPE_EXTRAS = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")
PROMPT_FORMAT = f"atom_hf.{KEY}"


def write_gguf(
    model: LlamaForCausalLM, tokenizer: PreTrainedTokenizerFast, path: Path, precision: str
) -> None:
    config, quantization = model.config, GGMLQuantizationType[precision.upper()]
    unusual = config.attention_bias or config.mlp_bias or config.hidden_act != "silu"
    if unusual or config.rope_parameters["rope_type"] != "default":
        raise AtomError("GGUF is written only for Llamas with SiLU, plain RoPE and no biases.")
    writer = gguf.GGUFWriter(path, "llama")
    _add_tokenizer(writer, model, tokenizer)
    file_type = "ALL_F32" if precision == "f32" else f"MOSTLY_{quantization.name}"
    writer.add_file_type(gguf.LlamaFileType[file_type])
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
    for name, values in _tensors(model):
        tensor_type = _tensor_type(name, values, quantization)
        writer.add_tensor(name, gguf.quantize(values, tensor_type), raw_dtype=tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_gguf(file: Path) -> LlamaForCausalLM:
    """Through transformers' own reader, which shares no code with our writer.

    The file must not lie beside an adapter, which that reader would apply to it.
    """
    with redirect_stderr(StringIO()):  # its progress bar heeds no setting
        return LlamaForCausalLM.from_pretrained(
            file.parent, gguf_file=file.name, dtype=torch.float32
        )


def read_gguf_tokenizer(file: Path) -> PreTrainedTokenizerFast:
    tokenizer = AutoTokenizer.from_pretrained(file.parent, gguf_file=file.name)
    if recorded := gguf.GGUFReader(file).get_field(PROMPT_FORMAT):
        tokenizer.init_kwargs[KEY] = recorded.contents()
    return tokenizer


def is_export_of(file: Path, model: LlamaForCausalLM) -> bool:
    """Whether quantising the model's weights again gives exactly the file's tensors."""
    try:
        stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
        return all(
            gguf.quantize(values, stored[name].tensor_type).tobytes() == stored[name].data.tobytes()
            for name, values in _tensors(model)
        )
    except IndexError, KeyError, ValueError, NotImplementedError, gguf.QuantError:
        return False  # damaged, of another shape, or in a type that only llama.cpp writes


def _tensors(model: LlamaForCausalLM) -> Iterator[tuple[str, np.ndarray]]:
    """The weights under llama.cpp's names and in its order of rows. A tied head is left out."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = parameter.detach().float().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp's RoPE pairs neighbours
            halves = values.reshape(-1, 2, model.config.head_dim // 2, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        yield str(names.get_name(name, [".weight"])), np.ascontiguousarray(values)


def _tensor_type(
    name: str, values: np.ndarray, quantization: GGMLQuantizationType
) -> GGMLQuantizationType:
    block_size = gguf.GGML_QUANT_SIZES[quantization][0]
    if values.ndim == 1:
        return GGMLQuantizationType.F32
    if values.shape[-1] % block_size:
        return GGMLQuantizationType.F16
    if quantization == GGMLQuantizationType.Q4_0 and not name.startswith("blk."):
        return GGMLQuantizationType.Q8_0  # as llama.cpp's own quantiser spares the output matrix
    return quantization


def _add_tokenizer(
    writer: gguf.GGUFWriter, model: LlamaForCausalLM, tokenizer: PreTrainedTokenizerFast
) -> None:
    parts, leading = json.loads(tokenizer.backend_tokenizer.to_str()), leading_ids(tokenizer)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer_name(tokenizer))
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
    writer.add_string(PROMPT_FORMAT, prompt_format(tokenizer))


def _pre_tokenizer_name(tokenizer: PreTrainedTokenizerFast) -> str:
    """llama.cpp's name for the pre-tokenizer, provided that it would give the same ids."""
    parts, leading = json.loads(tokenizer.backend_tokenizer.to_str()), leading_ids(tokenizer)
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
