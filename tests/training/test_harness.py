import json
import re
import time

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import atom_hf
from atom_hf.data.examples import read_examples
from atom_hf.data.rows import Report
from atom_hf.data.sources import Source
from atom_hf.training.trainer import AtomTrainer
from tests.support import (
    LAST_WEIGHTS,
    PUBLISHED,
    ROOT,
    forked_python,
    logged,
    pairs,
    record_of,
    weights,
    write_jsonl,
)

LAUNCH = ("-m", "accelerate.commands.launch")
AFTER_THREE_SENTENCES = re.compile(
    r"(Story:(?:.*?[.!?](?=\s)){3}).*?(?=\n(Summary|Words|Features|Random sentence):|\Z)", re.DOTALL
)


@pytest.mark.usefixtures("whole_endings", "mini_by_default")
def test_the_demo_fine_tunes_the_default_model_and_writes_a_story(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said = cli("sft").err
    for fact in ("parameters", "tokens in", "steps", "process(es)", "tokens/s", "left"):
        assert fact in said
    results = record_of(tmp_path / "runs" / "sft")["results"]
    assert results["eval_loss"] < results["eval_loss_before"]
    shown = forked_python(ROOT / "docs" / "demo.py", "runs/sft", env={"HF_HUB_OFFLINE": "1"}).stdout
    assert len(shown.partition("### Story:\n")[2].split()) > 20


def test_the_bundled_model_takes_the_default_data(cli, tmp_path):
    cli("sft", "--max_steps", 1, "--output_dir", tmp_path)
    assert record_of(tmp_path)["parameters"] == atom_hf.load()[0].num_parameters()


@pytest.mark.parametrize("batch", [1, 3])
def test_validation_loss_is_token_weighted_at_any_batch_size(cli, commands, tmp_path, batch):
    rows = [row | {"prompt": "Say:"} for row in pairs(7)]
    flags = ("--eval_data", write_jsonl(tmp_path / "held.jsonl", rows), "--bf16", "false")
    cli(*commands["sft"], *flags, "--per_device_eval_batch_size", batch, "--max_steps", 1,
        "--output_dir", tmp_path / "run")  # fmt: skip
    model, tokenizer = atom_hf.load(tmp_path / "run")
    total = count = 0
    for row in rows:
        prompt, response = tokenizer.encode("Say:"), [*tokenizer.encode(row["completion"]), 0]
        labels = torch.tensor([[-100] * len(prompt) + response])
        total += model(torch.tensor([prompt + response]), labels=labels).loss.item() * len(response)
        count += len(response)
    results = record_of(tmp_path / "run")["results"]
    assert (results["eval_loss"], results["eval_tokens"]) == (pytest.approx(total / count), count)


def test_16_bit_weights_train_in_fp32_and_a_pad_row_that_is_eos_learns(cli, commands, tmp_path):
    model, tokenizer = atom_hf.load(PUBLISHED, dtype=torch.bfloat16)
    model.config.tie_word_embeddings, model.config.pad_token_id = False, 0
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    tokenizer.pad_token = tokenizer.eos_token
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "half")
    cli("pretrain", "--model", tmp_path / "half", *commands["pretrain"][3:], "--bf16", "--use_cpu",
        "--weight_decay", 0, "--max_steps", 2, "--output_dir", tmp_path / "run")  # fmt: skip
    trained = weights(tmp_path / "run")
    assert {tensor.dtype for tensor in trained.values()} == {torch.float32}
    before = model.get_input_embeddings().weight[0].float()
    assert not torch.equal(trained["model.embed_tokens.weight"][0], before)


@pytest.mark.usefixtures("whole_endings")
@pytest.mark.parametrize("kind", ["pretrain", "lora"])
def test_a_runs_record_runs_again_as_a_recipe(cli, commands, tmp_path, monkeypatch, kind):
    # TensorBoard names its files by the second, and opens a new one for the last validation.
    validate = AtomTrainer.validate
    monkeypatch.setattr(AtomTrainer, "validate", lambda self: time.sleep(1) or validate(self))
    first, second = tmp_path / "first", tmp_path / "second"
    cli(*commands[kind], "--num_train_epochs", 1.5, "--seed", 7, "--hub_token", "hf_secret",
        "--save_steps", 4, "--report_to", "tensorboard", "--output_dir", first)  # fmt: skip
    cli(commands[kind][0], "--recipe", first / "recipe.yaml", "--output_dir", second)
    torch.testing.assert_close(weights(first), weights(second), atol=0, rtol=0)
    record = record_of(first)
    assert record["identity"] == record_of(second)["identity"]
    assert (record["identity"]["seed"], record["versions"]["torch"]) == (7, torch.__version__)
    assert len(logged(first, "grad_norm")) == 6
    assert (first / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert any(b"train/loss" in file.read_bytes() for file in first.rglob("events.out.*"))
    assert not any(b"hf_secret" in file.read_bytes() for file in first.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    "flags",
    [
        ["--gradient_checkpointing"],
        ["--neftune_noise_alpha", "5"],
        ["--optim", "sgd", "--lr_scheduler_type", "cosine"],
        ["--dataloader_num_workers", "1"],
        ["--eval_strategy", "epoch", "--save_strategy", "epoch", "--load_best_model_at_end"],
    ],
    ids=lambda flags: flags[0],
)
def test_trainer_flags_work(cli, commands, tmp_path, flags):
    cli(*commands["sft"], *flags, "--num_train_epochs", 2, "--output_dir", tmp_path / "run")
    assert len(logged(tmp_path / "run")) == 8
    assert len(logged(tmp_path / "run", "eval_loss")) == 2


def test_label_smoothing_still_predicts_the_next_token(cli, commands, tmp_path):
    for factor in (0, 1e-6):
        flags = ("--label_smoothing_factor", factor, "--bf16", "false", "--max_steps", 1)
        cli(*commands["sft"], *flags, "--output_dir", tmp_path / str(factor))
    assert logged(tmp_path / "1e-06") == pytest.approx(logged(tmp_path / "0"), rel=1e-4)


def test_preview_marks_the_trained_tokens_and_writes_nothing(cli, commands, tmp_path):
    shown = cli(*commands["sft"], "--preview", "--output_dir", tmp_path / "run").out
    assert "\nrun:[[Once upon <|endoftext|>]]\n" in shown
    assert not (tmp_path / "run").exists()


def test_launched_sft_on_real_records_lowers_the_response_loss(real_data, mini_folder, tmp_path):
    data = ("--data", real_data / "instruct-records.txt", "--num_train_epochs", 1)
    data += ("--eval_data", real_data / "instruct-cut-edges.txt")  # 5% would be three stories
    data += ("--model", mini_folder, "--learning_rate", 1e-4)  # it has seen such stories already
    forked_python(
        *LAUNCH, ROOT / "training" / "sft.py", *data, "--threads", 1, "--output_dir", tmp_path
    )
    results = record_of(tmp_path)["results"]
    assert results["eval_loss"] < results["eval_loss_before"]


@pytest.mark.usefixtures("mini_by_default")
def test_a_model_overfitted_on_16_records_reproduces_them_and_stops(cli, real_data, tmp_path):
    records = sorted(
        (real_data / "instruct-records.txt").read_text().split("<|endoftext|>"), key=len
    )
    late = [text for text in records if re.search("Story:.*Summary:", text, re.DOTALL)]
    early = [text for text in records if "Story:" in text and text not in late]
    chosen = [AFTER_THREE_SENTENCES.sub(r"\1", text) for text in late[:8] + early[:8]]
    (tmp_path / "a.txt").write_text("<|endoftext|>".join(chosen))
    (tmp_path / "b.txt").write_text(early[8])
    data = ("--data", tmp_path / "a.txt", "--eval_data", tmp_path / "b.txt")
    settings = ("--batch_size", 4, "--num_train_epochs", 25, "--learning_rate", 2e-3)
    cli("sft", *data, *settings, *LAST_WEIGHTS, "--output_dir", tmp_path / "run")
    model, tokenizer = atom_hf.load(tmp_path / "run")
    examples = read_examples(Source(str(tmp_path / "a.txt")).locate(), Report())
    prompts, stories = zip(*(example.texts for example in examples), strict=True)
    written = model.generate_text(tokenizer, prompts, temperature=0, return_full_text=False)
    assert written == list(stories)
    assert len(written) == 16
    assert not any("Summary:" in text for text in written)


def test_smollm2_learns_from_stories_and_stays_a_stock_llama(cli, real_data, tmp_path):
    data = json.dumps({"path": str(real_data / "stories-train.jsonl.gz"), "records": 100})
    cli("pretrain", "--model", "HuggingFaceTB/SmolLM2-135M", "--data", data,
        "--eval_data", real_data / "stories-valid.jsonl", "--eval_tokens", 512, "--max_steps", 2,
        "--sequence_length", 128, "--batch_size", 2, "--save_strategy", "no",
        "--output_dir", tmp_path)  # fmt: skip
    results = record_of(tmp_path)["results"]
    assert results["eval_loss"] < results["eval_loss_before"]
    assert not list(tmp_path.glob("*.py"))
    model = AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=False)
    assert (type(model), model.num_parameters()) == (LlamaForCausalLM, 134_515_008)
