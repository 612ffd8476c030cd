"""Adapters that stock peft saved."""

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import atom_hf
from atom_hf import AtomError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save_adapter(base, folder, added=0, **settings):
    """Returns token ids, and peft's logits for them."""
    torch.manual_seed(0)
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(base),
        AutoTokenizer.from_pretrained(base),
    )
    if added:
        tokenizer.add_tokens([f"<new{index}>" for index in range(added)])
        model.resize_token_embeddings(len(tokenizer))
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **settings))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    ids = torch.arange(len(tokenizer) - 20, len(tokenizer))[None]
    return ids, model.eval()(ids).logits


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"], "added": 2},
        {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"target_modules": ["q_proj"], "added": 2},
        {"target_modules": ["q_proj"], "added": 2, "modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj"], "added": 2, "trainable_token_indices": [384, 385]},
    ],
    ids=str,
)
def test_an_adapter_of_the_embeddings_gives_pefts_logits_also_merged(
    cli, standard, tmp_path, settings
):
    ids, expected = save_adapter(standard, tmp_path / "adapter", **settings)
    cli("convert", tmp_path / "adapter", tmp_path / "merged")
    for name in ("adapter", "merged"):
        model, tokenizer = atom_hf.load(tmp_path / name)
        assert (model(ids).logits - expected).abs().max() < 1e-4
        assert len(tokenizer) == 384 + settings.get("added", 0)


def test_a_tensor_that_the_adapter_has_no_place_for_is_still_named(standard, tmp_path):
    save_adapter(standard, tmp_path, target_modules=["lm_head"])
    file = tmp_path / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors | {"base_model.model.model.norm.weight": torch.ones(48)}, file)
    with pytest.raises(AtomError, match=r"extra tensor \S+norm"):
        atom_hf.load(tmp_path)


def test_an_adapters_own_end_token_holds_also_merged(cli, standard, tmp_path):
    save_adapter(standard, tmp_path / "adapter", target_modules=["q_proj"])
    model, tokenizer = atom_hf.load(tmp_path / "adapter")
    ids = model.generate(**tokenizer("The", return_tensors="pt"), do_sample=False, max_new_tokens=4)
    *before, end = ids[0].tolist()
    GenerationConfig(eos_token_id=end).save_pretrained(tmp_path / "adapter")
    cli("convert", tmp_path / "adapter", tmp_path / "merged")
    for name in ("adapter", "merged"):
        model, tokenizer = atom_hf.load(tmp_path / name)
        assert atom_hf.generate_text(model, tokenizer, "The") == tokenizer.decode(before)
        assert model.config.eos_token_id == end
