"""Saves a Llama's weights as other people's code would. It shares nothing with the importer."""

import json
from dataclasses import dataclass, field

import torch
from safetensors.torch import save_file


@dataclass
class Layout:
    config: str  # its keys for width, layers, heads, context, epsilon and RoPE base
    outer: str  # embedding, final norm and, if it is stored, head
    layer: str
    parts: dict  # name -> which of n1, n2, q, k, v, o, gate, up and down it stacks
    interleaved: bool = False
    by_head: bool = False
    buffers: bool = False
    extra: dict = field(default_factory=dict)


def parts(text):
    return dict(item.split("=") for item in text.split())


ATOM_CARD = Layout(
    "D L H T", "emb.weight norm.w", "blocks.{}.",
    parts("n1.w=n1 n2.w=n2 attn.qkv.weight=q,k,v attn.o.weight=o "
          "mlp.w1.weight=gate mlp.w3.weight=up mlp.w2.weight=down"),
    extra={"VOCAB": 4096, "eos_token_id": 0},
)  # fmt: skip
LAYOUTS = {
    "horizon-like": Layout(
        "d_model n_layers n_heads max_seq_len norm_eps rope_theta",
        "tok_emb.weight norm_f.weight lm_head.weight", "blocks.{}.",
        parts("norm1.weight=n1 norm2.weight=n2 attn.qkv.weight=q,k,v attn.proj.weight=o "
              "mlp.w1.weight=gate mlp.w3.weight=up mlp.w2.weight=down"),
        extra={"model_type": "horizon"},
    ),
    "llama2.c": Layout(
        "dim n_layers n_heads max_seq_len norm_eps rope_base",
        "_orig_mod.tok_embeddings.weight _orig_mod.norm.weight _orig_mod.output.weight",
        "_orig_mod.layers.{}.",
        parts("attention_norm.weight=n1 ffn_norm.weight=n2 attention.wq.weight=q "
              "attention.wk.weight=k attention.wv.weight=v attention.wo.weight=o "
              "feed_forward.w1.weight=gate feed_forward.w3.weight=up feed_forward.w2.weight=down"),
        interleaved=True,
    ),
    "nanoGPT, with its RoPE base only in a buffer": Layout(
        "n_embd n_layer n_head block_size eps",
        "module.transformer.wte.weight module.transformer.ln_f.scale", "module.transformer.h.{}.",
        parts("ln_1.scale=n1 ln_2.scale=n2 attn.c_attn.weight=q,k,v attn.c_proj.weight=o "
              "mlp.c_fc1.weight=up mlp.c_fc2.weight=gate mlp.c_proj.weight=down"),
        interleaved=True, buffers=True,
    ),
    "stacked MLP, head only": Layout(
        "embed_dim num_layers num_heads context_length rms_norm_eps theta",
        "head.weight final_norm.g", "layers.{}.",
        parts("ln1.g=n1 ln2.g=n2 att.query.weight=q att.key.weight=k att.value.weight=v "
              "att.out.weight=o ffn.fc1.weight=up,gate ffn.fc2.weight=down"),
    ),
    "head by head": Layout(
        "hidden_size num_hidden_layers num_attention_heads n_positions rms_norm_eps rope_theta",
        "model.embed.weight model.norm.weight", "model.blocks.{}.",
        parts("attn_norm.weight=n1 mlp_norm.weight=n2 attn.query_key_value.weight=q,k,v "
              "attn.dense.weight=o mlp.gate_up_proj.weight=gate,up mlp.down_proj.weight=down"),
        by_head=True, extra={"model_type": "mine"},
    ),
    "flat, with w3 as down": Layout(
        "d_model depth heads seq_len eps rope_base",
        "embedding.weight norm.w", "blocks.{}.",
        parts("n1.w=n1 n2.w=n2 wq.weight=q wk.weight=k wv.weight=v wo.weight=o "
              "w1.weight=gate w2.weight=up w3.weight=down"),
        interleaved=True,
    ),
}  # fmt: skip


def save_as(layout, model, tokenizer, folder):
    config, decoder, width = model.config, model.model, model.config.head_dim
    base = config.rope_parameters["rope_theta"]
    ends = (decoder.embed_tokens, decoder.norm, model.lm_head)
    tensors = {name: end.weight for name, end in zip(layout.outer.split(), ends, strict=False)}
    for index, block in enumerate(decoder.layers):
        own = {"n1": block.input_layernorm.weight, "n2": block.post_attention_layernorm.weight}
        own |= {name: getattr(block.self_attn, f"{name}_proj").weight for name in "qkvo"}
        own |= {name: getattr(block.mlp, f"{name}_proj").weight for name in ("gate", "up", "down")}
        for name in "qk" * layout.interleaved:
            pairs = [row for low in range(width // 2) for row in (low, low + width // 2)]
            own[name] = torch.cat([head[pairs] for head in own[name].split(width)])
        for name, stacked in layout.parts.items():
            pieces = [own[part] for part in stacked.split(",")]
            if layout.by_head and len(pieces) == 3 and len(pieces[0]) == len(pieces[1]):
                heads = zip(*(piece.split(width) for piece in pieces), strict=True)
                pieces = [piece for head in heads for piece in head]
            tensors[layout.layer.format(index) + name] = torch.cat(pieces)
        if layout.buffers:
            angles = torch.arange(8.0)[:, None] / base ** (torch.arange(0, width, 2) / width)
            found = {
                "cos": angles.cos(),
                "sin": angles.sin(),
                "bias": torch.ones(1, 1, 8, 8).tril(),
            }
            tensors |= {f"{layout.layer.format(index)}attn.{k}": v for k, v in found.items()}
    folder.mkdir()
    save_file(
        {name: t.detach().clone() for name, t in tensors.items()}, folder / "model.safetensors"
    )
    values = (config.hidden_size, config.num_hidden_layers, config.num_attention_heads,
              config.max_position_embeddings, config.rms_norm_eps, base)  # fmt: skip
    settings = dict(zip(layout.config.split(), values, strict=False)) | layout.extra
    (folder / "config.json").write_text(json.dumps(settings))
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    return folder
