"""`--overwrite` loses neither the old model nor the user's files, wherever it is stopped."""

import json
import os
import shutil
import sys
from contextlib import contextmanager
from functools import cache

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer, dynamic_module_utils

import atom_hf
from atom_hf.hub import card
from atom_hf.training import harness, record
from tests.support import FORMAT_1, logged, record_of

USERS_FILES = (
    "model-notes-of-mine.safetensors",
    "checkpoint-999/notes.txt",
    "checkpoint-2/notes.txt",
    "base/notes.txt",
)
CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.truncate", "os.link"}
watchers = []


def audit(event, arguments):
    is_change = event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    if is_change and watchers:
        watcher = watchers.pop()  # so that it does not see its own changes
        watcher()
        watchers.append(watcher)


@pytest.fixture(scope="session")
def kill_points():
    """A context that keeps what a folder holds before each change that Python makes to any file."""
    sys.addaudithook(audit)

    @contextmanager
    def watch(folder):
        states, known = [], {}

        def keep():
            state = {name: known.setdefault(data, data) for name, data in contents(folder).items()}
            if state not in states[-1:]:
                states.append(state)

        watchers.append(keep)
        try:
            yield states
        finally:
            watchers.clear()

    return watch


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None
        for path in sorted(folder.rglob("*"))
    }


def restore(state, folder):
    shutil.rmtree(folder)
    folder.mkdir()
    for name, data in state.items():
        if data is None:
            (folder / name).mkdir()
        else:
            (folder / name).write_bytes(data)


def add_users_files(run):
    for name in USERS_FILES:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("mine")


@torch.no_grad()
def behaviour(model, tokenizer):
    ids = tokenizer("Once upon a time", return_tensors="pt").input_ids
    return ids.tolist(), tokenizer.chat_template, model(input_ids=ids).logits[0, -1].tolist()


def stock_behaviour(run):
    try:
        return behaviour(
            AutoModelForCausalLM.from_pretrained(run), AutoTokenizer.from_pretrained(run)
        )
    except OSError, ValueError:
        return None


def model_files(run):
    """All but the files that hold a time."""
    timed = ("run.json", "log.jsonl", "trainer_state.json", "complete.json", "README.md", ".pth")
    return {name: data for name, data in contents(run).items() if not name.endswith(timed)}


@pytest.fixture
def runs(commands, standard, bundle):
    """They differ in kind, tokenizer and files. The adapter keeps a small base model in `base/`."""
    bundle(standard)
    short = ["--max_steps", 2, "--save_steps", 2, "--bf16", "false"]
    adapter = [*commands["lora"], "--model", "atom-mini"]
    return {"full": [*commands["pretrain"], *short], "adapter": [*adapter, *short]}


@pytest.mark.parametrize(("old", "new"), [("full", "adapter"), ("adapter", "full")])
def test_an_overwriting_run_may_be_killed_at_any_point(
    cli, runs, standard, bundle, kill_points, tmp_path, monkeypatch, old, new
):
    # These take longer than the runs do.
    monkeypatch.setattr(harness, "load", lambda folder: (torch.nn.Identity(), None))  # for the card
    monkeypatch.setattr(record, "version", cache(record.version))
    monkeypatch.setattr(yaml, "SafeLoader", getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    monkeypatch.setattr(harness, "sample", lambda *given: "sample")
    monkeypatch.setattr(card, "write_card", lambda *given: card.stamped("card"))
    # Two files of code stand for them all, since each further one adds the same states again.
    monkeypatch.setattr(dynamic_module_utils, "get_relative_import_files", lambda file: [])
    base, tokenizer = atom_hf.load(standard)
    del base.model.layers[1:]
    base.config.num_hidden_layers = 1
    for part in (base, tokenizer):
        part.save_pretrained(tmp_path / "base")
    bundle(tmp_path / "base")
    run = tmp_path / "run"
    cli(*runs[old], "--output_dir", run)
    add_users_files(run)
    before, stock_before = behaviour(*atom_hf.load(run)), stock_behaviour(run)
    command = [*runs[new], "--output_dir", run, "--overwrite"]
    with kill_points(run) as states:
        cli(*command)
    after, stock_after = behaviour(*atom_hf.load(run)), stock_behaviour(run)
    unbroken, losses = model_files(run), logged(run)
    assert before[0] != after[0] and stock_before and stock_after
    assert ("base/config.json" in unbroken) == (new == "adapter")

    is_new, trained_again, visible = [], [], None
    for state in states:
        restore(state, run)
        loaded = behaviour(*atom_hf.load(run))
        assert loaded in (before, after)
        is_new.append(loaded == after)
        previous, visible = visible, {name: state[name] for name in state if name[0] != "."}
        if visible != previous:
            assert stock_behaviour(run) in (stock_before, stock_after, None)
        assert all(state[name] == b"mine" for name in USERS_FILES)
        trained_again.append("step 2/2" in cli(*command).err)
        assert model_files(run) == unbroken
        assert (logged(run), record_of(run)["finished"]) == (losses, True)
        assert (run / "README.md").exists()
    assert is_new == sorted(is_new) and min(is_new.count(False), is_new.count(True)) > 20
    assert not any(trained_again[is_new.index(True) - 10 :])


def test_a_run_that_diverges_leaves_the_old_model(cli, refusal, commands, tmp_path):
    command = [*commands["sft"], "--max_steps", 4, "--output_dir", tmp_path / "run"]
    cli(*command)
    before = contents(tmp_path / "run")
    assert "nan" in refusal(*command, "--overwrite", "--learning_rate", 1e30)
    assert before.items() <= contents(tmp_path / "run").items()
    log = (tmp_path / "run" / ".next" / "log.jsonl").read_text()
    assert "null" in log and "NaN" not in log and "Infinity" not in log


@pytest.mark.parametrize("stored_format", [1, 2])
@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer_config.json"])
def test_an_edited_file_is_refused_by_name(cli, refusal, runs, tmp_path, stored_format, name):
    run = tmp_path / "run"
    if stored_format == 1:
        shutil.copytree(FORMAT_1 / "finished", run)
    else:
        cli(*runs["full"], "--output_dir", run)
    (run / name).write_text(json.dumps(json.loads((run / name).read_text()) | {"top_k": 3}))
    if name == "generation_config.json":  # as in a copy that did not keep the times
        (run / "run.json").touch()
    else:
        os.utime(run / name, (0, (run / "run.json").stat().st_mtime + 60))
    before = contents(run)
    command = [*runs["adapter"], "--output_dir", run, "--overwrite"]
    assert f"{name} has been edited" in refusal(*command)
    assert contents(run) == before
    (run / name).rename(tmp_path / name)
    cli(*command)
    assert hasattr(atom_hf.load(run)[0], "peft_config")


@pytest.mark.parametrize("name", ["finished", "adapter", "interrupted"])
def test_only_its_own_files_go_from_a_folder_of_format_1(cli, runs, tmp_path, name):
    run, fresh = shutil.copytree(FORMAT_1 / name, tmp_path / "run"), tmp_path / "fresh"
    add_users_files(run)
    cli(*runs["full"], "--output_dir", run, "--overwrite")
    cli(*runs["full"], "--output_dir", fresh)
    add_users_files(fresh)
    assert model_files(run) == model_files(fresh)
    assert record_of(run)["format"] == 2


def test_a_users_card_curve_and_edited_checkpoint_outlive_the_run(cli, runs, tmp_path):
    run = tmp_path / "run"
    cli(*runs["full"], "--output_dir", run)
    for name in ("README.md", "loss.png", "checkpoint-2/config.json"):
        (run / name).write_text("mine")
    assert "step 2/2" in cli(*runs["full"], "--output_dir", run, "--overwrite").err
    for name in ("README.md", "loss.png", "checkpoint-2.old/config.json"):
        assert (run / name).read_text() == "mine"
    assert behaviour(*atom_hf.load(run / "checkpoint-2")) == behaviour(*atom_hf.load(run))


def test_an_adapters_base_is_not_overwritten(cli, refusal, commands, tmp_path):
    base, adapter, step = tmp_path / "base", tmp_path / "adapter", ("--max_steps", 1)
    cli(*commands["sft"], *step, "--output_dir", base)
    cli(*commands["lora"], *step, "--model", base, "--output_dir", adapter)
    before = contents(base)
    message = refusal(*commands["sft"], "--model", adapter, "--output_dir", base, "--overwrite")
    assert f"an adapter of {base}" in message
    assert contents(base) == before


def test_an_edit_during_training_is_named_and_costs_no_training(
    cli, refusal, runs, tmp_path, monkeypatch
):
    run = tmp_path / "run"
    command = [*runs["full"], "--output_dir", run, "--overwrite"]
    cli(*command)
    edited, fit = run / "generation_config.json", harness.fit
    monkeypatch.setattr(harness, "fit", lambda *given: (fit(*given), edited.write_text("{}")))
    assert f"{edited} has been edited" in refusal(*command)
    assert edited.read_text() == "{}"
    edited.unlink()
    finishing = cli(*command).err
    assert "Saved the model" in finishing and "step 2/2" not in finishing
