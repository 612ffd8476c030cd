import copy
from functools import partial

import pytest
import torch

from atom_hf.training import lean_adamw
from atom_hf.training.lean_adamw import HIGHEST_BETA, LeanAdamW

FUSED = partial(torch.optim.AdamW, fused=True)


def take_steps(optimizer, sizes):
    (weight,) = optimizer.param_groups[0]["params"]
    draws = torch.Generator().manual_seed(0)
    for size in sizes:
        weight.grad = size * (torch.randn(weight.shape, generator=draws) + 0.2)
        optimizer.step()
    return weight


@pytest.mark.parametrize("beta2", [0.95, HIGHEST_BETA])
def test_it_follows_torchs_adamw_as_gradients_shrink(monkeypatch, beta2):
    monkeypatch.setattr(lean_adamw, "SLICE", 700)
    settings = {"lr": 0.01, "betas": (0.9, beta2), "weight_decay": 0.1}
    lean, stock = (
        kind([torch.zeros(40, 50)], **settings) for kind in (LeanAdamW, torch.optim.AdamW)
    )
    found, expected = (take_steps(one, torch.logspace(0, -3, 400)) for one in (lean, stock))
    assert (found - expected).norm() < 0.01 * expected.norm()
    assert lean.state[found]["exp_avg_sq"].nbytes == found.nbytes // 2


@pytest.mark.parametrize("second", [LeanAdamW, FUSED])
@pytest.mark.parametrize("first", [LeanAdamW, FUSED])
def test_either_goes_on_from_what_either_saved_and_skips_an_overflow(first, second):
    saved = first([torch.zeros(64)])
    resumed = second([take_steps(saved, [1, 2]).clone().requires_grad_()])
    resumed.load_state_dict(copy.deepcopy(saved.state_dict()))
    (weight,), scaler = resumed.param_groups[0]["params"], torch.amp.GradScaler("cpu")
    scaler.scale(weight.sum() * torch.inf).backward()
    scaler.step(resumed)
    found, expected = (take_steps(one, [3, 1, 2]) for one in (resumed, saved))
    torch.testing.assert_close(found, expected, rtol=0, atol=0 if first is second else 3e-5)
