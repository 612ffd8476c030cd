"""How hand-written Llama-style checkpoints name things. To read another, add its aliases here."""

import re

# Our setting -> the keys that a config.json may give it under.
CONFIG_KEYS = {
    "hidden_size": "hidden_size D d_model dim n_embd n_embed embed_dim model_dim emb_dim",
    "num_hidden_layers": "num_hidden_layers L n_layer n_layers num_layers layers depth",
    "num_attention_heads": "num_attention_heads H n_head n_heads num_heads heads",
    "num_key_value_heads": "num_key_value_heads n_kv_heads n_kv_head num_kv_heads kv_heads",
    "head_dim": "head_dim d_head head_size",
    "max_position_embeddings": "max_position_embeddings T block_size max_seq_len context_length "
    "seq_len n_positions n_ctx max_seq_length context_size sequence_length",
    "vocab_size": "vocab_size VOCAB n_vocab",
    "rms_norm_eps": "rms_norm_eps norm_eps eps rms_eps layer_norm_eps layer_norm_epsilon",
    "rope_theta": "rope_theta rope_base rotary_base theta",
    "tie_word_embeddings": "tie_word_embeddings tie_weights tie_embeddings",
    "hidden_act": "hidden_act activation activation_function",
    "eos_token_id": "eos_token_id",
}

# Keys that would change the computation, at any value but this one.
NEUTRAL = dict.fromkeys(["partial_rotary_factor", "rotary_pct", "rope_pct", "logit_scale"], 1)
NEUTRAL |= dict.fromkeys(["sliding_window", "window_size", "qk_norm", "use_qk_norm", "alibi"], 0)
NEUTRAL |= dict.fromkeys(["logit_softcap", "final_logit_softcapping", "attn_logit_softcapping"], 0)

# Role -> the last part of its module's name, outside the layers.
OUTER = {
    "embed_tokens": "embed_tokens emb embed embedding embeddings tok_emb token_emb tok_embeddings "
    "token_embedding token_embeddings token_embed tok_embed wte word_embeddings",
    "norm": "norm ln_f norm_f final_norm final_layernorm out_norm ln_final norm_out",
    "lm_head": "lm_head head output output_proj out_head unembed",
}
NORMS = {
    "input_layernorm": "input_layernorm n1 norm1 norm_1 ln1 ln_1 attn_norm attention_norm rms_1",
    "post_attention_layernorm": "post_attention_layernorm n2 norm2 norm_2 ln2 ln_2 mlp_norm "
    "ffn_norm ff_norm rms_2",
}
# Roles joined by "+" are stacked by rows.
ATTENTION = {
    "q_proj": "q_proj q wq w_q query w_query to_q",
    "k_proj": "k_proj k wk w_k key w_key to_k",
    "v_proj": "v_proj v wv w_v value w_value to_v",
    "q_proj+k_proj+v_proj": "qkv qkv_proj c_attn attn wqkv w_qkv to_qkv query_key_value in_proj",
    "o_proj": "o_proj o wo w_o out out_proj proj c_proj dense to_out",
}
# Of "numbered" matrices, the shape tells which is down, and only scoring tells gate from up.
MLP = {
    "gate_proj": "gate_proj gate w_gate",
    "up_proj": "up_proj up w_up",
    "gate_proj+up_proj": "gate_up_proj gate_up w_gate_up",
    "down_proj": "down_proj down w_down",
    "numbered": "w1 w2 w3 w12 w13 fc1 fc2 fc3 fc_1 fc_2 c_fc c_fc1 c_fc2 c_proj proj "
    "linear1 linear2",
}
MLP_MODULES = "mlp ffn ff feed_forward feedforward swiglu"

PREFIXES = re.compile(r"(module\.|_orig_mod\.)*")
LAYER = re.compile(r"(?:.*\.)?(?:\w+_)?(?:layers|blocks|h|layer|block)\.(\d+)\.(.*)")
WEIGHT = re.compile(r"\.(weight|w|scale|g|gamma)$")
BUFFER = re.compile(r"(^|[._])(cos|sin|freqs|inv_freq|mask|tril)(_cached?|_cis)?$|attn\.bias$")


def lookup(table: dict[str, str], alias: str) -> str | None:
    return next((role for role, names in table.items() if alias.lower() in names.split()), None)
