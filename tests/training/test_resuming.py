"""A repeated command goes on with its run, or says which file prevents that."""

import json
import signal

import pytest
import torch
from transformers import TrainerCallback

import atom_hf
from atom_hf.cli.train import parse_flags
from atom_hf.training.checkpoints import Interrupted
from atom_hf.training.harness import train
from atom_hf.training.recipe import make_config
from tests.support import PUBLISHED, forked_python, logged, weights


class StopAfter(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **unused):
        if state.global_step == self.step:
            signal.raise_signal(signal.SIGINT)


def call(task, *flags, callbacks=()):
    return train(make_config(task, *parse_flags(task, list(map(str, flags)))), callbacks)


def interrupt(*command, step=2):
    with pytest.raises(Interrupted) as stop:
        call(*command, callbacks=[StopAfter(step)])
    assert stop.value.signal_number == signal.SIGINT


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def command(commands, run):
    return [*commands["sft"], "--max_steps", 4, "--output_dir", run]


@pytest.mark.usefixtures("whole_endings")
def test_training_returns_its_results_and_prints_nothing(command, run, capsys):
    first, again = call(*command), call(*command)
    assert capsys.readouterr().out == ""
    assert [entry["loss"] for entry in first.history if "loss" in entry] == logged(run)
    assert first.results["eval_loss"] == logged(run, "eval_loss")[-1]
    assert (again.output_dir, again.results, again.history) == (run, first.results, first.history)
    assert first.sample and again.sample is None


def test_an_interrupted_overwrite_resumes_and_a_finished_one_trains_again(cli, command, run):
    for _ in ("in an empty folder", "over the finished run"):
        interrupt(*command, "--overwrite")
        assert "Resuming from step 2." in cli(*command, "--overwrite").err
        assert len(logged(run)) == 4
    interrupt(*command, "--overwrite")
    assert "Resuming" not in cli(*command, "--overwrite", "--seed", 1).err


def test_an_edited_checkpoint_is_kept_and_named(cli, refusal, command, run):
    interrupt(*command)
    file = run / "checkpoint-2" / "config.json"
    saved = file.read_text()
    file.write_text(saved.replace("\n", " "))  # of the same size
    assert f"{file} is missing or has changed" in refusal(*command)
    file.write_text(saved)
    assert "Resuming from step 2." in cli(*command).err


def test_a_damaged_checkpoint_is_passed_over_and_old_ones_keep_users_files(cli, command, run):
    command += ["--save_steps", 1]
    interrupt(*command, step=3)
    (run / "checkpoint-3" / "optimizer.pt").unlink()
    (run / "checkpoint-2" / "notes.txt").write_text("mine")
    assert "Resuming from step 2." in cli(*command).err
    assert [path.name for path in (run / "checkpoint-2").iterdir()] == ["notes.txt"]
    assert (run / "checkpoint-3" / "optimizer.pt").exists()


@pytest.mark.parametrize("name", ["generation_config.json", "model.safetensors"])
def test_a_file_gone_from_a_finished_run_is_named(cli, refusal, command, run, name):
    cli(*command)
    (run / name).unlink()
    assert f"{name} is missing" in refusal(*command)


def test_the_best_checkpoint_is_kept_and_loaded(cli, command, run):
    command += ["--save_steps", 1, "--eval_steps", 1, "--save_total_limit", 1]
    command += ["--learning_rate", 0.3, "--warmup_steps", 3]  # so high that it only does harm
    interrupt(*command, step=3)
    cli(*command)
    losses = logged(run, "eval_loss")
    best = 1 + losses.index(min(losses))
    assert best < 3
    torch.testing.assert_close(weights(run), weights(run / f"checkpoint-{best}"), atol=0, rtol=0)


def test_a_checkpoint_made_in_fp16_resumes_without_it(cli, command, run):
    interrupt(*command)
    torch.save(torch.amp.GradScaler("cpu").state_dict(), run / "checkpoint-2" / "scaler.pt")
    assert "Resuming from step 2." in cli(*command).err


def test_a_license_may_change_on_resuming_and_after_the_end(cli, command, run):
    interrupt(*command, "--license", "mit")
    for flags, license in (
        (["--license", "apache-2.0"], "apache-2.0"),
        ([], "apache-2.0"),
        (["--license", "cc0-1.0"], "cc0-1.0"),
    ):
        cli(*command, *flags)
        for name in ("README.md", "recipe.yaml"):
            assert f"license: {license}\n" in (run / name).read_text()


@pytest.mark.parametrize("part", ["draw_curve", "card.write_card", "sample"])
def test_a_fault_after_training_does_not_cost_the_model(cli, command, run, monkeypatch, part):
    monkeypatch.setattr(f"atom_hf.training.harness.{part}", lambda *given: 1 / 0)
    assert "ZeroDivisionError" in cli(*command).err
    assert atom_hf.generate_text(*atom_hf.load(run), "Once", max_new_tokens=2).startswith("Once")
    assert json.loads((run / "run.json").read_text())["finished"]


def test_the_curve_is_drawn_whatever_backend_a_notebook_names(tmp_path):
    code = (
        "import os, sys; from atom_hf.training.progress import draw_curve;"
        "draw_curve([{'step': 1, 'loss': 2.0}], sys.argv[1]); print(os.environ['MPLBACKEND'])"
    )
    done = forked_python(
        "-c", code, tmp_path / "loss.png", env={"MPLBACKEND": "not_installed_here"}
    )
    assert done.stdout == "not_installed_here\n"
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("kind", ["sft", "lora"])
def test_a_run_resumes_after_a_release_has_retrained_the_bundled_model(
    commands, kind, bundle, standard, mini_folder, run
):
    words = ["atom-mini" if word == PUBLISHED else word for word in commands[kind]]
    command, unbroken = [*words, "--max_steps", 4, "--output_dir"], run.with_name("unbroken")
    bundle(standard)
    call(*command, unbroken)
    interrupt(*command, run)
    bundle(mini_folder)  # of another shape, and with another tokenizer
    call(*command, run)
    assert logged(run) == logged(unbroken)
    torch.testing.assert_close(weights(run), weights(unbroken), rtol=0, atol=0)
