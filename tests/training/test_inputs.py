"""What a run is trained on, and what its checkpoint says of that."""

import copy
import csv
import json

import numpy as np
import pytest
import torch

import atom_hf
from atom_hf.prompt_formats import prompt_format
from atom_hf.training import inputs
from tests.support import (
    LAST_WEIGHTS,
    PUBLISHED,
    SMOLLM2,
    STORIES,
    logged,
    pairs,
    record_of,
    write_jsonl,
)

CHATML = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
MAPPED = ("--prompt_column", "a", "--response_column", "b")


@pytest.fixture
def run(cli, tmp_path):
    """Trains a step on some rows, and returns the pair that loads from the result."""

    def train(task, rows, *flags, model=PUBLISHED, name="run"):
        data = write_jsonl(tmp_path / f"{name}.jsonl", rows)
        cli(
            task,
            "--model",
            model,
            "--data",
            data,
            "--max_steps",
            1,
            "--output_dir",
            tmp_path / name,
            *flags,
        )
        return atom_hf.load(tmp_path / name)

    return train


def asked(tokenizer, text):
    turns = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize(
    ("row", "flags", "recorded", "frame"),
    [
        ({"prompt": "Hi", "completion": "Ho"}, (), "prompt", "Hi"),
        ({"a": "Hi", "b": "Ho"}, MAPPED, "prompt", "Hi\t"),
        ({"question": "Hi", "answer": "Ho"}, (), "chat", "### Instruction:\nHi\n### Response:\n"),
        ({"story": "Ho"}, (), "story", "### Instruction:\nHi\n### Story:\n"),
    ],
)
def test_a_checkpoint_records_how_it_was_prompted(run, row, flags, recorded, frame):
    _, tokenizer = run("sft", [row], *flags)
    assert (prompt_format(tokenizer), asked(tokenizer, "Hi")) == (recorded, frame)


def test_a_base_model_has_no_template_that_it_never_saw(cli, run, commands, tmp_path):
    cli(*commands["pretrain"], "--max_steps", 1, "--output_dir", tmp_path / "scratch")
    for _, tokenizer in (atom_hf.load(tmp_path / "scratch"), run("pretrain", ["Dear diary."])):
        assert (prompt_format(tokenizer), tokenizer.chat_template) == ("raw", None)


def test_a_sheet_goes_through_the_template_of_a_chat_model(run, tmp_path):
    run("sft", [{"question": "Hi", "answer": "Ho"}], name="chat")
    _, tokenizer = run("sft", [{"a": "Hi", "b": "Ho"}], *MAPPED, model=tmp_path / "chat")
    assert (prompt_format(tokenizer), asked(tokenizer, "Hi")[:3]) == ("chat", "###")


@pytest.fixture
def instruct(tiny, tmp_path):
    """A model with a spare token, and a tokenizer that ends a turn with it."""
    model, tokenizer = copy.deepcopy(tiny)
    tokenizer.add_tokens(["<|done|>"], special_tokens=True)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "base")
    tokenizer.eos_token, tokenizer.chat_template = "<|done|>", CHATML
    tokenizer.save_pretrained(tmp_path / "instruct")
    return tokenizer.eos_token_id


@pytest.mark.parametrize("lora", [(), ("--lora_rank", 2)])
def test_a_model_stops_at_the_end_token_that_it_was_trained_on(run, tmp_path, instruct, lora):
    flags = ("--tokenizer", tmp_path / "instruct", *lora)
    model, _ = run("sft", [{"question": "Hi", "answer": "Ho"}], *flags, model=tmp_path / "base")
    assert model.generation_config.eos_token_id == instruct
    atom_hf.export(tmp_path / "run", tmp_path / "llama", format="llama")
    for name in ("config.json", "generation_config.json"):
        assert json.loads((tmp_path / "llama" / name).read_text())["eos_token_id"] == instruct


def test_a_tokenizer_with_another_vocabulary_is_refused(cli, refusal, commands, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [story[::-1] for story in STORIES])
    cli("tokenizer", "--data", data, "--vocab_size", 300, "--output_dir", tmp_path / "bpe")
    flags = ("--tokenizer", tmp_path / "bpe", "--output_dir", tmp_path / "run")
    assert "gives other ids to" in refusal(*commands["sft"], *flags)


def test_the_last_partial_window_is_learned_like_the_first(cli, mini, mini_folder, tmp_path):
    text = " ".join(np.random.default_rng(0).permutation(STORIES[0].split())[:40])
    (tmp_path / "a.txt").write_text(text)
    (tmp_path / "b.txt").write_text(STORIES[1])
    ids = torch.tensor(mini[1].encode(text))
    length = len(ids) * 2 // 3
    cli("pretrain", "--model", mini_folder, "--data", tmp_path / "a.txt", "--eval_data",
        tmp_path / "b.txt", "--sequence_length", length, "--num_train_epochs", 25,
        "--learning_rate", 2e-3, *LAST_WEIGHTS,
        "--output_dir", tmp_path / "run")  # fmt: skip
    model, _ = atom_hf.load(tmp_path / "run")
    for window in (ids[None, :length], ids[None, length - 1 :]):
        assert model(window, labels=window).loss < 0.5


def test_no_repeated_flag_drops_a_value(cli, tmp_path):
    first, second = (
        write_jsonl(tmp_path / f"{name}.jsonl", ["Ant.", "Bee.", name]) for name in "xy"
    )
    shown = cli("pretrain", "--model", PUBLISHED, "--data", first, "--data", second,
                "--exclude", "Ant", "--exclude", "Bee", "--preview").out  # fmt: skip
    assert [line[2] for line in shown.splitlines() if line.startswith("[[")] == ["x", "y"]


def test_a_run_does_not_read_its_own_output(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, story in enumerate(STORIES[:5]):
        (tmp_path / f"{index}.txt").write_text(story)
    command = ("pretrain", "--model", PUBLISHED, "--data", ".", "--max_steps", 1)
    cli(*command)
    for name in ("first.jsonl", "second.jsonl"):
        assert "Wrote 5 examples" in cli("annotate", "--data", ".", "--output", name).err
    assert "already holds this run" in cli(*command).err


def test_a_folders_validation_split_validates(cli, tmp_path):
    (folder := tmp_path / "data").mkdir()
    for name, rows in (
        ("train", pairs()[:9]),
        ("validation", pairs()[9:12]),
        ("test", pairs()[12:]),
    ):
        write_jsonl(folder / f"{name}.jsonl", rows)
    cli(
        "sft",
        "--model",
        PUBLISHED,
        "--data",
        folder,
        "--max_steps",
        1,
        "--output_dir",
        tmp_path / "run",
    )
    record = record_of(tmp_path / "run")
    assert [item["counts"]["used"] for item in record["data"]] == [9, 3]
    cli("sft", "--recipe", tmp_path / "run" / "recipe.yaml", "--output_dir", tmp_path / "again")
    assert record_of(tmp_path / "again")["identity"] == record["identity"]


@pytest.mark.parametrize("stories", [12, 36])
def test_no_story_that_a_stage_validates_on_was_trained_earlier(
    cli, mini, mini_folder, tmp_path, monkeypatch, stories
):
    stages, prepare = [], inputs.prepare
    monkeypatch.setattr(inputs, "prepare", lambda *a: stages.append(prepare(*a)) or stages[-1])
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "plain.jsonl", STORIES[:stories])
    cli("pretrain", "--model", mini_folder, "--data", "plain.jsonl", "--max_steps", 1)
    write_jsonl(
        tmp_path / "more.jsonl", [*STORIES[:stories], *(s[:-20] + "." for s in STORIES[:4])]
    )
    cli("annotate", "--data", "more.jsonl", "--words", 1, 2, "--output", "asked.jsonl")
    cli("sft", "--model", "runs/pretrain", "--data", "asked.jsonl", "--max_steps", 1)
    _, tokenizer = mini
    first, second = stages
    pretrained = tokenizer.decode(first.train.sample(10**6))
    validated = [second.validation[index] for index in range(len(second.validation))]
    assert validated
    for row in validated:
        assert tokenizer.decode(row["input_ids"][row["trained"] > 0]) not in pretrained


def test_smollm2_learns_to_route_tickets_from_a_sheet(cli, real_data, tmp_path):
    with (real_data / "banking77-train.csv").open(newline="") as sheet:
        header, *rows = csv.reader(sheet)
    with (tmp_path / "tickets.csv").open("w", newline="") as sheet:
        csv.writer(sheet).writerows([header, *rows[:1500:5]])  # which are sorted by category
    cli("sft", "--model", SMOLLM2, "--data", tmp_path / "tickets.csv", "--prompt_column", "text",
        "--response_column", "category", "--max_steps", 2, "--batch_size", 4, "--eval_tokens", 200,
        "--save_strategy", "no", "--output_dir", tmp_path / "run")  # fmt: skip
    results = record_of(tmp_path / "run")["results"]
    assert results["eval_loss"] < results["eval_loss_before"]
    assert len(logged(tmp_path / "run")) == 2
