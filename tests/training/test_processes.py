import json

import pytest
import torch

from tests.support import ROOT, forked_python, free_port, logged, posix_only, record_of, weights

EXACT = ("--bf16", "false", "--max_steps", 6)
ACCELERATE = "-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {}"
TORCHRUN = (  # which can fork, so that its processes need not import torch
    "-m torch.distributed.run --nproc-per-node 2 --master-port {} --run-path --start-method fork"
)


def assert_agree(folder, other):
    torch.testing.assert_close(weights(folder), weights(other), atol=1e-5, rtol=0)
    for name in ("loss", "grad_norm", "eval_loss"):
        assert logged(folder, name) == pytest.approx(logged(other, name), rel=1e-5)


@posix_only
@pytest.mark.parametrize("kind", ["pretrain", "sft", "untied, recomputed", "shortcuts"])
def test_two_processes_match_one(cli, commands, tmp_path, kind):
    task, *flags = commands.get(kind, commands["pretrain"])
    launch = ()
    if kind == "shortcuts":
        flags += ["--num_hidden_layers", 3, "--sampled_softmax", 64]
    elif kind not in commands:
        shape = json.loads((tmp_path / "shape.json").read_text()) | {"tie_word_embeddings": False}
        (tmp_path / "shape.json").write_text(json.dumps(shape))
        launch = ("--gradient_checkpointing", "--per_device_train_batch_size", 1)
    elif kind == "sft":  # over an earlier run
        cli(task, *flags, "--max_steps", 1, "--output_dir", tmp_path / "two")
        launch = ("--overwrite",)
    done = forked_python(
        *(ACCELERATE if kind == "sft" else TORCHRUN).format(free_port()).split(),
        *(ROOT / "training" / f"{task}.py", *flags, *EXACT),
        *(*launch, "--save_steps", 3, "--output_dir", tmp_path / "two"),
        env={"ATOM_HF_CACHE": str(tmp_path / "cache")},
    )
    cli(task, *flags, *EXACT, "--output_dir", tmp_path / "one")
    assert record_of(tmp_path / "two")["hardware"]["processes"] == 2
    assert done.stderr.count("Saved the model") == 1
    assert len(list((tmp_path / "cache").glob("tokens-*/"))) == 1
    assert_agree(tmp_path / "two", tmp_path / "one")


def test_batches_of_8x1_and_2x4_with_unequal_responses_agree(cli, commands, tmp_path):
    for size, turns in ((8, 1), (2, 4)):
        split = ("--per_device_train_batch_size", size, "--gradient_accumulation_steps", turns)
        cli(*commands["sft"][:5], *EXACT, *split, "--output_dir", tmp_path / f"{size}x{turns}")
    assert record_of(tmp_path / "2x4")["gradient_accumulation_steps"] == 4
    assert_agree(tmp_path / "8x1", tmp_path / "2x4")


@pytest.mark.skipif(torch.accelerator.is_available(), reason="describes a machine with no GPU")
def test_launches_that_would_not_do_what_they_say_are_refused(refusal, commands, monkeypatch):
    assert "never sharded" in refusal(*commands["sft"], "--fsdp")
    with monkeypatch.context() as patch:
        patch.setenv("ACCELERATE_USE_FSDP", "true")
        assert "never sharded" in refusal(*commands["sft"])
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "did not join up" in refusal(*commands["sft"])
