import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import atom_hf
from atom_hf import AtomError, story_prompt
from tests.support import LAST_WEIGHTS, RECORDS, weights, write_jsonl


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.arange(40)[None]).logits


@pytest.mark.parametrize("family", ["atom", "llama"])
def test_adapter_merged_and_reloaded_logits_agree(cli, commands, standard, tmp_path, family):
    if family == "llama":
        config = LlamaConfig.from_json_file(standard / "config.json")
        config.model_type, config.auto_map = "llama", {}
        model = LlamaForCausalLM.from_pretrained(standard, config=config)
        model.save_pretrained(tmp_path / "llama")
        standard = shutil.copytree(tmp_path / "llama", standard, dirs_exist_ok=True)
    run, merged = tmp_path / "run", tmp_path / "merged"
    cli(*commands["lora"], "--model", standard, "--max_steps", 5, "--output_dir", run)
    cli("convert", run, merged)

    base = AutoModelForCausalLM.from_pretrained(standard)
    untuned = logits(base)
    expected = logits(PeftModel.from_pretrained(base, run))
    assert (expected - untuned).abs().max() > 0.1
    reloaded = AutoModelForCausalLM.from_pretrained(merged)
    assert reloaded.config.model_type == family
    for model in (atom_hf.load(run)[0], atom_hf.load(run)[0].merge_and_unload(), reloaded):
        assert (logits(model) - expected).abs().max() < 1e-4


@pytest.mark.usefixtures("mini_by_default")
def test_a_tuned_adapter_stops_by_itself_wherever_its_folder_goes(cli, tmp_path):
    rows = [
        {"words": row["words"], "story": row["story"].split(".")[0] + "."} for row in RECORDS[:9]
    ]
    data, held = (
        write_jsonl(tmp_path / "a.jsonl", rows[:8]),
        write_jsonl(tmp_path / "b.jsonl", rows[8:]),
    )
    cli("sft", "--lora_rank", 8, "--data", data, "--eval_data", held, "--max_steps", 40,
        *LAST_WEIGHTS, "--output_dir", tmp_path / "run")  # fmt: skip
    model, tokenizer = atom_hf.load((tmp_path / "run").rename(tmp_path / "moved"))
    prompts = [story_prompt(row["words"]) for row in rows]
    texts = model.generate_text(tokenizer, prompts, temperature=0, return_full_text=False)
    assert all(text.endswith(".") and len(tokenizer.encode(text)) < 40 for text in texts)


def test_a_changed_base_or_an_incomplete_adapter_is_refused(cli, commands, standard, tmp_path):
    run = tmp_path / "run"
    cli(*commands["lora"], "--model", standard, "--max_steps", 1, "--output_dir", run)
    tensors = {name: tensor.clone() for name, tensor in weights(run).items()}
    dropped, _ = tensors.popitem()
    save_file(tensors, run / "adapter_model.safetensors")
    with pytest.raises(AtomError, match=f"missing tensor {dropped}"):
        atom_hf.load(run)
    save_file(
        {name: t * 2 for name, t in weights(standard).items()}, standard / "model.safetensors"
    )
    with pytest.raises(AtomError, match="no longer holds the weights"):
        atom_hf.load(run)
