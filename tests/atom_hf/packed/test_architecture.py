"""The allow-list: what it lets through is computed as the model itself would compute it."""

import peft
import pytest
import torch
import transformers as hf

from atom_hf import AtomError
from atom_hf.engine.decoder import open_decoder
from atom_hf.packed.collator import collate
from atom_hf.packed.forward import PackedForward

SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": 99,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
}


def build(family="Llama", **changes):
    torch.manual_seed(0)
    config = getattr(hf, f"{family}Config")(**SHAPE | changes)
    return getattr(hf, f"{family}ForCausalLM")(config).eval()


def add_lora(model, target):
    peft.get_peft_model(model, peft.LoraConfig(target_modules=[target], init_lora_weights=False))


def qwen_attention(model):
    model.model.layers[1].self_attn = build("Qwen3").model.layers[1].self_attn


def negate(module):
    module.register_forward_hook(lambda module, inputs, output: -output)


def test_a_stock_llama_runs_on_the_engine():
    assert open_decoder(build(), None)


@pytest.mark.parametrize("family", ["Qwen3", "Mistral", "Gemma"])
def test_a_model_that_only_looks_like_a_llama_is_refused_by_name(family):
    model = build(family)
    assert open_decoder(model, None) is None
    with pytest.raises(AtomError, match=f"is a {family}ForCausalLM"):
        PackedForward(model)


REFUSED = {
    "layers.1.self_attn is a .*Qwen3Attention": qwen_attention,
    "lm_head is a peft": lambda m: add_lora(m, "lm_head"),
    "lm_head has a bias": lambda m: setattr(m, "lm_head", torch.nn.Linear(32, 99)),
    "layers.0 has a forward hook": lambda m: negate(m.model.layers[0]),
    "layers.0 has its forward replaced": lambda m: setattr(m.model.layers[0], "forward", print),
    "not causal": lambda m: setattr(m.config, "is_causal", False),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_change_that_the_packed_pass_would_skip_is_refused_by_name(cause):
    model = build()
    REFUSED[cause](model)
    assert open_decoder(model, None) is None
    with pytest.raises(AtomError, match=cause):
        PackedForward(model)


ALLOWED = {
    "lora": lambda m: add_lora(m, "q_proj"),
    "a hook on the embedding, as NEFTune's": lambda m: negate(m.model.embed_tokens),
    "fewer layers in the config": lambda m: setattr(m.config, "num_hidden_layers", 1),
}


@pytest.mark.parametrize("change", ALLOWED)
def test_an_allowed_change_gives_the_models_own_loss(change):
    model, ids = build(), torch.arange(20)[None]
    before = model(ids, labels=ids).loss.item()
    ALLOWED[change](model)
    expected = model(ids, labels=ids).loss.item()
    found = PackedForward(model)(**collate([{"input_ids": ids[0].numpy()}]))["loss"].item()
    assert found == pytest.approx(expected, rel=1e-5) != before
