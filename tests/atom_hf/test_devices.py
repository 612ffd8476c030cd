"""The default device, on machines that are stood in for."""

import shutil

import pytest
import torch

import atom_hf
from atom_hf import AtomError, devices
from atom_hf.inference.loading import EngineModel, load_for_inference

LARGE = 135_000_000


@pytest.fixture
def machine(monkeypatch):
    def pretend(kind):
        gpu = kind and torch.device(kind)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **unused: gpu)
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
        monkeypatch.setattr(shutil, "which", lambda name: name if kind == "cuda" else None)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return pretend


@pytest.mark.parametrize(
    ("gpu", "asked", "parameters", "quantize", "expected"),
    [
        ("cuda", None, LARGE, None, "cuda"),
        ("cuda", "auto", None, None, "cuda"),
        ("cuda", None, 12_000_000, None, "cpu"),
        ("cuda", "cuda:1", 12_000_000, None, "cuda:1"),
        ("cuda", None, LARGE, "int8", "cpu"),
        ("cuda", "cpu", LARGE, None, "cpu"),
        ("mps", None, LARGE, None, "cpu"),
        ("mps", "mps", LARGE, None, "mps"),
        (None, None, LARGE, None, "cpu"),
    ],
)
def test_where_a_model_generates(machine, gpu, asked, parameters, quantize, expected):
    machine(gpu)
    reason = devices.why_generate_on_cpu(parameters, quantize)
    assert devices.announce_device(asked, reason) == expected


@pytest.mark.parametrize(("gpu", "expected"), [("cuda", "cuda"), ("mps", "mps"), (None, "cpu")])
def test_other_work_goes_to_any_gpu(machine, gpu, expected):
    machine(gpu)
    assert devices.announce_device(None) == expected


@pytest.mark.parametrize("name", ["gpu", "mps", "cuda:2"])
def test_a_device_that_is_not_there_is_named_before_any_loading(machine, name):
    machine("cuda")
    with pytest.raises(AtomError, match=name):
        atom_hf.load("no/such/folder", device=name)
    with pytest.raises(AtomError, match=name):
        load_for_inference(device=name)


def test_the_choice_is_logged_first_with_its_reason(machine, standard, capsys):
    machine("cuda")
    capsys.readouterr()
    assert isinstance(load_for_inference(standard)[0], EngineModel)
    first = capsys.readouterr().err.splitlines()[0]
    assert first == "Running on cpu, the default for a model under 50M parameters."


def test_load_stays_on_the_cpu_unless_it_is_given_a_device(machine, standard):
    machine("meta")
    assert atom_hf.load(standard)[0].device.type == "cpu"
    for device in ("auto", "meta", torch.device("meta")):
        assert atom_hf.load(standard, device=device)[0].device.type == "meta"
