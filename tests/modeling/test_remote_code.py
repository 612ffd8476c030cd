import json
import shutil

import pytest
from transformers import LlamaConfig, LlamaForCausalLM, pipeline

import atom_hf
from atom_hf.exporting import export
from tests.support import forked_python, pairs, write_jsonl

WITHOUT_THE_PACKAGE = """
import json, sys
sys.modules["atom_hf"] = None
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, pipeline

texts = []
for source in sys.argv[2:]:
    tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=True)
    model = AutoModelForCausalLM.from_pretrained(source, trust_remote_code=True)
    assert type(model).__module__.startswith("transformers_modules")
    assert tokenizer.pad_token and model.generation_config.do_sample and model.config.use_cache
    texts.append(model.generate_text(tokenizer, "The dog", temperature=0, max_new_tokens=20))
    writer = pipeline("text-generation", source, trust_remote_code=True)
    texts.append(writer("The dog", do_sample=False, max_new_tokens=20)[0]["generated_text"])
    assert type(AutoModel.from_pretrained(source, trust_remote_code=True)).__name__ == "AtomModel"
model.save_pretrained(sys.argv[1])
print(json.dumps(texts))
"""


def test_saved_folders_work_alone_by_path_and_by_repo_id(cli, published, tmp_path, hub):
    data, run = write_jsonl(tmp_path / "pairs.jsonl", pairs()), tmp_path / "run"
    cli("sft", "--model", published, "--data", data, "--output_dir", run, "--max_steps", 2,
        "--save_steps", 1)  # fmt: skip
    greedy = ("The dog", "--raw", "--temperature", 0, "--max_new_tokens", 20)
    final = cli("generate", *greedy, "--model", run).out[:-1]
    early = cli("generate", *greedy, "--model", run / "checkpoint-1").out[:-1]
    moved = hub.repos["someone/atom"] = run.rename(tmp_path / "moved")
    shutil.rmtree(published)

    sources = (moved, moved / "checkpoint-1", "someone/atom")
    done = forked_python("-c", WITHOUT_THE_PACKAGE, tmp_path / "again", *sources, env=hub.env)

    assert json.loads(done.stdout) == [final, final, early, early, final, final]
    code = {file.name for file in moved.glob("*.py")}
    assert {file.name for file in (tmp_path / "again").glob("*.py")} == code


ANY_VERSION = """
import json, sys
sys.modules["atom_hf"] = None
import torch, transformers as hf

folder, scaled, prompts = sys.argv[1], sys.argv[2], sys.argv[3:]
trust = {"trust_remote_code": True}
tokenizer = hf.AutoTokenizer.from_pretrained(folder, **trust)
model = hf.AutoModelForCausalLM.from_pretrained(folder, **trust)
writer = hf.pipeline("text-generation", folder, **trust)
batch = writer(prompts, batch_size=2, do_sample=False, max_new_tokens=20)
inputs = tokenizer(prompts[1], return_tensors="pt")
logits = [hf.AutoModelForCausalLM.from_pretrained(name, **trust)(**inputs).logits[0, -1].tolist()
          for name in (folder, scaled)]
hf.AutoModel.from_pretrained(folder, **trust)
for part in (model, tokenizer):
    part.save_pretrained(f"{folder}-again")

classifier = hf.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3, **trust)
assert torch.equal(classifier.model.norm.weight, model.model.norm.weight)
alone = torch.cat([classifier(**tokenizer(text, return_tensors="pt")).logits for text in prompts])
for tokenizer.padding_side, tokenizer.pad_token in (("left", tokenizer.pad_token), ("right", "!")):
    padded = tokenizer(prompts, padding=True, return_tensors="pt")
    output = classifier(**padded, labels=torch.tensor([0, 2]))
    assert torch.allclose(output.logits, alone, atol=1e-4) and output.loss > 0
print(json.dumps({
    "version": hf.__version__,
    "generate_text": model.generate_text(tokenizer, prompts, temperature=0, max_new_tokens=20),
    "pipeline": [texts[0]["generated_text"] for texts in batch],
    "special": tokenizer.all_special_tokens,
    "logits": logits,
}))
"""


def test_a_saved_atom_works_in_the_stock_tools_of_each_version(
    any_transformers, standard, tmp_path
):
    version, env = any_transformers
    model, tokenizer = atom_hf.load(standard)
    model.config.rope_parameters["rope_theta"] = 500.0
    model.generation_config.no_repeat_ngram_size = 3
    tokenizer.add_special_tokens({"extra_special_tokens": ["~"]})
    model.save_pretrained(standard)
    tokenizer.save_pretrained(standard)
    model.config.rope_parameters |= {"rope_type": "linear", "factor": 2.0}
    model.save_pretrained(scaled := tmp_path / "scaled")
    prompts = ["Tom", "One day, a little bird fell out of her nest and"]

    seen = json.loads(forked_python("-c", ANY_VERSION, standard, scaled, *prompts, env=env).stdout)

    assert seen["version"].startswith(version)
    assert seen["special"] == ["<|endoftext|>", "!", "~"]
    for folder, logits in zip((scaled, standard), reversed(seen["logits"]), strict=True):
        config = LlamaConfig.from_json_file(folder / "config.json")
        llama = LlamaForCausalLM.from_pretrained(folder, config=config)
        expected = llama(**tokenizer(prompts[1], return_tensors="pt")).logits[0, -1]
        assert logits == pytest.approx(expected.tolist(), abs=1e-4)
    greedy = {"do_sample": False, "max_new_tokens": 20}
    written = [llama.generate(**tokenizer(text, return_tensors="pt"), **greedy) for text in prompts]
    texts = [tokenizer.decode(ids[0], skip_special_tokens=True) for ids in written]
    assert seen["generate_text"] == seen["pipeline"] == texts
    model, tokenizer = atom_hf.load(f"{standard}-again")
    assert model.generate_text(tokenizer, prompts, temperature=0, max_new_tokens=20) == texts


@pytest.mark.parametrize("kind", ["run", "checkpoint", "llama"])
def test_a_trained_model_writes_and_classifies_in_batches(cli, published, tmp_path, kind):
    data, folder = write_jsonl(tmp_path / "pairs.jsonl", pairs()), tmp_path / "run"
    cli("sft", "--model", published, "--data", data, "--output_dir", folder, "--max_steps", 1,
        "--save_steps", 1)  # fmt: skip
    if kind == "checkpoint":
        folder /= "checkpoint-1"
    elif kind == "llama":  # of a model whose config has no pad token
        folder = export(published, tmp_path / "llama", format="llama").path
    texts = ["Tom", "One day, a little bird fell"]
    writer = pipeline("text-generation", folder, do_sample=False, max_new_tokens=8)
    assert writer(texts, batch_size=2) == [writer(text) for text in texts]
    classifier = pipeline("text-classification", folder)
    alone = [classifier(text)[0]["score"] for text in texts]
    assert [one["score"] for one in classifier(texts, batch_size=2)] == pytest.approx(alone, 1e-4)


TRL = """
import json, sys
sys.modules["atom_hf"] = None
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "ABCD")]
settings = SFTConfig(sys.argv[2], assistant_only_loss=True, trust_remote_code=True, max_steps=2,
                     use_cpu=True, bf16=False, save_strategy="no", report_to=[])
trainer = SFTTrainer(sys.argv[1], settings, train_dataset=Dataset.from_list([{"messages": turns}]))
labels = next(iter(trainer.get_train_dataloader()))["labels"]
loss = trainer.train().training_loss
print(json.dumps([trainer.processing_class.decode(labels[labels >= 0]), loss]))
"""


def test_trl_trains_on_the_replies_alone(standard, tmp_path):
    printed = forked_python("-c", TRL, standard, tmp_path / "trl").stdout
    trained, loss = json.loads(printed.splitlines()[-1])
    assert trained == "B<|endoftext|>D<|endoftext|>"
    assert 0 < loss < 30
