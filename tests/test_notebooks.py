"""Training where the machine changes under a run, as on Colab, and in a notebook's process."""

import logging

import pytest
import torch
import yaml
from transformers import Trainer, trainer

import atom_hf
from atom_hf import AtomError, hardware
from atom_hf.training import arguments, fitting
from atom_hf.training.checkpoints import Interrupted
from atom_hf.training.recipe import make_config
from tests.support import PUBLISHED, logged, pairs, weights
from tests.training.test_resuming import StopAfter

SFT = {"model": PUBLISHED, "batch_size": 4, "max_steps": 6, "bf16": False, "threads": 1}


def as_on_a_t4(patch):
    """What differs there: a loss scaler, CUDA's generator, the files' device, memory and logs."""
    prepare, state = Trainer.create_accelerator_and_postprocess, torch.zeros(16, dtype=torch.uint8)

    def with_scaler(self):
        prepare(self)
        self.accelerator.scaler = torch.amp.GradScaler("cpu")
        self.accelerator.native_amp, self.accelerator.state._mixed_precision = True, "fp16"
        patch.setattr(torch, "autocast", lambda **unused: torch.enable_grad())

    def with_cuda(method):
        def call(*given):
            with pytest.MonkeyPatch.context() as inner:
                inner.setattr(torch.cuda, "is_available", lambda: True)
                inner.setattr(torch.cuda.random, "get_rng_state", lambda: state)
                method(*given)

        return call

    def save_from_cuda(*given):
        with pytest.MonkeyPatch.context() as inner:
            inner.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
            save(*given)

    save = Trainer._save_optimizer_and_scheduler
    patch.setattr(Trainer, "create_accelerator_and_postprocess", with_scaler)
    patch.setattr(Trainer, "_save_optimizer_and_scheduler", save_from_cuda)
    for name in ("_save_rng_state", "_load_rng_state"):
        patch.setattr(Trainer, name, with_cuda(getattr(Trainer, name)))
    patch.setattr(hardware, "micro_batch_tokens", lambda *unused: 40)
    return {"logging_steps": arguments.GPU_LOGGING_STEPS}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return atom_hf.sft(pairs(), **SFT, output_dir=tmp_path_factory.mktemp("unbroken")).output_dir


@pytest.mark.parametrize("begins_on_gpu", [True, False])
def test_a_run_goes_on_when_its_gpu_goes_or_comes(tmp_path, unbroken, caplog, begins_on_gpu):
    def train(on_gpu, *callbacks):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(logging.getLogger("transformers"), "propagate", True)
            extra = as_on_a_t4(patch) if on_gpu else {}
            atom_hf.sft(pairs(), **SFT | extra, callbacks=callbacks, output_dir=tmp_path)

    with pytest.raises(Interrupted):
        train(begins_on_gpu, StopAfter(3))
    checkpoint = tmp_path / "checkpoint-3"
    assert (checkpoint / "scaler.pt").exists() == begins_on_gpu
    assert (b"cuda:0" in (checkpoint / "optimizer.pt").read_bytes()) == begins_on_gpu
    caplog.clear()
    train(not begins_on_gpu)
    assert not [item.message for item in caplog.records if item.levelno >= logging.WARNING]
    torch.testing.assert_close(weights(tmp_path), weights(unbroken), atol=1e-5, rtol=0)
    assert len(logged(tmp_path)) == 4  # three steps one by one, and three at once


def test_the_stock_notebook_table_is_left_out(tmp_path, monkeypatch):
    from transformers.utils.notebook import NotebookProgressCallback

    shown = []
    for module in (trainer, fitting):  # as transformers sets it in a kernel
        monkeypatch.setattr(module, "DEFAULT_PROGRESS_CALLBACK", NotebookProgressCallback)
    monkeypatch.setattr("IPython.display.display", lambda *given, **unused: shown.append(given))
    atom_hf.sft(pairs(), **SFT | {"max_steps": 1}, disable_tqdm=False, output_dir=tmp_path)
    assert not shown


@pytest.fixture
def gpu(monkeypatch):
    def pretend(kind):
        device = torch.device(kind)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **unused: device)
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)

    return pretend


@pytest.mark.parametrize(
    ("kind", "task", "asked", "told", "expected"),
    [
        ("cuda", "sft", None, "False", "cuda"),
        ("cuda", "sft", None, "True", "cpu"),
        ("cuda", "sft", "auto", "1", "cpu"),
        ("cuda", "pretrain", "cpu", "False", "cpu"),
        ("mps", "pretrain", None, "False", "mps"),
        ("mps", "sft", None, "False", "cpu"),
        ("mps", "sft", "mps", "False", "mps"),
    ],
)
def test_training_runs_where_its_first_line_says(
    gpu, monkeypatch, capsys, kind, task, asked, told, expected
):
    gpu(kind)
    monkeypatch.setenv("ACCELERATE_USE_CPU", told)
    config = arguments.on_device(make_config(task, None, {"device": asked}))
    assert capsys.readouterr().err.startswith(f"Running on {expected}, ")
    assert hardware.device_type(config.use_cpu) == expected


def test_a_named_gpu_that_accelerate_would_not_use_is_refused(gpu, monkeypatch):
    gpu("cuda")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    with pytest.raises(AtomError, match="ACCELERATE_USE_CPU or --device cuda"):
        atom_hf.sft(device="cuda")


def test_a_recipe_does_not_keep_the_device_of_its_run(unbroken):
    assert "use_cpu" not in yaml.safe_load((unbroken / "recipe.yaml").read_bytes())
