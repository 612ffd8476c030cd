"""What a GPU would be asked to do, counted without one. Reading a meta tensor's value fails."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaForCausalLM

import atom_hf
from atom_hf.packed import attention
from atom_hf.packed.collator import collate
from atom_hf.packed.loss import summed_loss
from atom_hf.training.forward import TrainingForward
from tests.support import through_torch


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view:
            self.counts[function.overloadpacket.__name__] += 1
        return function(*args, **kwargs or {})


@pytest.fixture
def no_autocast(monkeypatch):
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device=None: False)  # none on meta


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_a_pass_reads_nothing_back_and_has_one_attention_call_a_layer(
    monkeypatch, no_autocast, smoothing
):
    """None goes through SDPA, which on an H100 would have cuDNN plan for each new shape."""
    has_kernel = attention.has_varlen_kernel
    monkeypatch.setattr(
        attention, "has_varlen_kernel", lambda _, size: has_kernel(torch.device("cuda"), size)
    )
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    with torch.device("meta"):
        forward = TrainingForward(LlamaForCausalLM(LlamaConfig(num_hidden_layers=3, **shape)))
    forward.smoothing = smoothing
    batch = collate([{"input_ids": np.arange(length)} for length in (1000, 30, 7, 30)])
    with Operations() as seen:
        forward(**batch)["loss"].backward()
    assert {name: count for name, count in seen.counts.items() if "attention" in name} == {
        "_efficient_attention_forward": 3,
        "_efficient_attention_backward": 3,
    }


def test_the_loss_of_a_horizon_step_takes_few_operations(no_autocast):
    with torch.device("meta"):
        hidden, head = (torch.empty(rows, 320, requires_grad=True) for rows in (65536, 8192))
        targets = torch.empty(65536, dtype=torch.long)
    with Operations() as seen:
        summed_loss(hidden, head, targets).backward()
    assert seen.counts["mm"] == 3 * 4  # slices of 2**27 logits
    assert seen.counts.total() < 120


def test_sampling_through_torch_brings_no_logits_to_the_host(tiny):
    sizes = []

    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("cpu", "numpy", "tolist", "item", "__array__"):
                sizes.append(args[0].numel())
            return function(*args, **kwargs or {})

    settings = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": 0}
    with through_torch(tiny[0]), Reads():
        atom_hf.generate_text(*tiny, "Once", min_new_tokens=5, max_new_tokens=5, **settings)
    assert sizes == [1] * 5
