import json
import signal

import pytest
import torch
from filelock import FileLock

import atom_hf
from atom_hf.training import checkpoints
from tests.support import logged, posix_only, record_of, weights
from tests.training.faulty_run import faulty_run


def assert_same_run(folder, other):
    torch.testing.assert_close(weights(folder), weights(other), atol=0, rtol=0)
    assert logged(folder) == logged(other)
    assert logged(folder, "grad_norm") == logged(other, "grad_norm")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@posix_only
@pytest.mark.parametrize("kind", ["pretrain", "sft", "lora"])
def test_a_killed_run_ends_bit_identical(cli, commands, tmp_path, kind):
    command = [*commands[kind], "--max_steps", 11, "--save_steps", 2, "--output_dir"]
    command[-1:-1] = ["--per_device_train_batch_size", 2]
    cli(*command, tmp_path / "unbroken")
    assert logged(tmp_path / "unbroken", "epoch")[6] // 1 == 1  # step 7 is in the second epoch
    for fault, step, resumed in (("mid-step", 3, 0), ("mid-save", 6, 2), ("mid-step", 7, 4)):
        done = faulty_run(fault, step, *command, tmp_path / "run")
        assert done.returncode == -signal.SIGKILL, done.stderr
        assert (f"Resuming from step {resumed}." in done.stderr) == bool(resumed)
    assert "Resuming from step 6." in cli(*command, tmp_path / "run").err
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@posix_only
def test_signals_save_first_and_no_step_is_taken_twice(cli, commands, tmp_path):
    shape = tmp_path / "shape.json"  # with dropout, so that the random state matters too
    shape.write_text(json.dumps(json.loads(shape.read_text()) | {"attention_dropout": 0.1}))
    command = [*commands["pretrain"], "--max_steps", 7, "--output_dir"]
    cli(*command, tmp_path / "unbroken")
    for name, step, status in (("SIGINT", 2, 130), ("SIGTERM", 7, 143)):
        done = faulty_run(name, step, *command, tmp_path / "run")
        assert (done.returncode, "Traceback" in done.stderr) == (status, False)
        assert f"Saved step {step}." in done.stderr
    cli(*command, tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@posix_only
def test_a_full_disk_leaves_the_last_checkpoint_good(cli, commands, tmp_path):
    command = [*commands["sft"], "--max_steps", 6, "--save_steps", 2, "--save_total_limit", 1]
    done = faulty_run("full-disk", 4, *command, "--output_dir", tmp_path / "run")
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "If the disk is full" in done.stderr
    assert "Resuming from step 2." in cli(*command, "--output_dir", tmp_path / "run").err
    cli(*command, "--output_dir", tmp_path / "unbroken")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert [path.name for path in (tmp_path / "run").glob("checkpoint-*")] == ["checkpoint-6"]


def test_checkpoints_come_by_the_clock_and_a_damaged_one_is_not_trusted(
    cli, commands, tmp_path, monkeypatch
):
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_SAVES", 0)
    cli(*commands["sft"], "--max_steps", 6, "--output_dir", tmp_path / "run")
    before_decay, *kept = checkpoints.checkpoint_folders(tmp_path / "run")
    assert before_decay.name == "checkpoint-2"
    assert [path.name for path in kept] == ["checkpoint-5", "checkpoint-6"]
    (kept[1] / "optimizer.pt").unlink()
    assert [checkpoints.damaged_file(path) for path in kept] == [None, kept[1] / "optimizer.pt"]


def test_a_non_finite_loss_stops_the_run_before_anything_bad_is_saved(refusal, commands, tmp_path):
    wild = ("--learning_rate", 1e30, "--warmup_steps", 0, "--max_steps", 9, "--logging_steps", 50)
    message = refusal(*commands["sft"], *wild, "--save_steps", 1, "--output_dir", tmp_path / "run")
    assert "nan at step" in message
    assert not (tmp_path / "run" / "model.safetensors").exists()
    for checkpoint in (tmp_path / "run").glob("checkpoint-*"):
        assert all(tensor.isfinite().all() for tensor in weights(checkpoint).values())


def test_a_finished_or_different_run_is_replaced_only_when_asked(cli, refusal, commands, tmp_path):
    run = tmp_path / "run"
    command = [*commands["lora"], "--max_steps", 2, "--output_dir", run]
    cli(*command)
    (run / "notes.txt").write_text("mine")
    before = snapshot(run)
    assert "already holds this run" in cli(*command).err
    assert "learning_rate was" in refusal(*command, "--learning_rate", 0.5)
    with (tmp_path / "pairs.jsonl").open("a") as file:
        file.write('{"prompt": "one", "completion": "more"}')
    assert "data was" in refusal(*command)
    assert "does not exist" in refusal(*command, "--overwrite", "--data", tmp_path / "typo.txt")
    assert "starts from" in refusal(
        *commands["sft"], "--model", run, "--output_dir", run, "--overwrite"
    )
    assert snapshot(run) == before

    cli(*commands["sft"], "--max_steps", 1, "--output_dir", run, "--overwrite")
    assert isinstance(atom_hf.load(run)[0], atom_hf.AtomForCausalLM)
    assert (len(logged(run)), record_of(run)["finished"]) == (1, True)
    assert (run / "notes.txt").read_text() == "mine"


def test_a_folder_of_other_files_or_in_use_is_refused(refusal, commands, standard, tmp_path):
    before = snapshot(standard)
    assert "not this run's" in refusal(*commands["sft"], "--output_dir", standard)
    assert "move it away" in refusal(*commands["sft"], "--output_dir", standard, "--overwrite")
    assert snapshot(standard) == before
    (tmp_path / "busy").mkdir()
    with FileLock(tmp_path / "busy" / ".lock"):
        assert "Another process" in refusal(*commands["sft"], "--output_dir", tmp_path / "busy")


def test_a_run_whose_final_model_is_lost_ends_from_its_last_step(
    cli, commands, tmp_path, monkeypatch
):
    monkeypatch.setattr(checkpoints, "SECONDS_AT_RISK", 0)
    command = [*commands["sft"], "--max_steps", 3, "--output_dir", tmp_path / "run"]
    cli(*command)
    expected = {name: tensor.clone() for name, tensor in weights(tmp_path / "run").items()}
    (tmp_path / "run" / "model.safetensors").unlink()
    assert "Resuming from step 3." in cli(*command, "--bf16", "false").err
    torch.testing.assert_close(weights(tmp_path / "run"), expected, atol=0, rtol=0)
