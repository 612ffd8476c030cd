import pytest
import torch

from atom_hf.training.muon import Muon, orthogonalise


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(32, 96), (96, 32), (40, 56)])
def test_updates_approach_the_polar_factor(shape, dtype):
    torch.manual_seed(0)
    matrices = torch.randn(3, *shape) * torch.tensor([1e-6, 1, 1e3])[:, None, None]
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    error = orthogonalise(matrices.to(dtype)).float() - left @ right
    assert torch.linalg.matrix_norm(error, 2).max() < 0.35


def test_a_zero_or_rank_one_gradient_gives_a_bounded_update():
    matrices = torch.stack([torch.zeros(16, 16), torch.ones(16, 16)]).bfloat16()
    sizes = torch.linalg.matrix_norm(orthogonalise(matrices).float(), 2)
    assert sizes[0] == 0
    assert 0.6 < sizes[1] < 1.4


def test_it_follows_torchs_muon_on_matrices_and_adamw_on_the_rest():
    torch.manual_seed(0)
    ours, theirs = ([torch.zeros(48, 16), torch.zeros(16)] for _ in range(2))
    groups = [{"params": ours[:1], "muon": True, "momentum": 0.9}, {"params": ours[1:]}]
    optimizers = [
        Muon(groups, torch.float32, lr=0.02),
        torch.optim.Muon(theirs[:1], lr=0.02, momentum=0.9, weight_decay=0.01),
        torch.optim.AdamW(theirs[1:], lr=0.02),
    ]
    for _ in range(4):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours[0] - theirs[0]).norm() < 0.3 * theirs[0].norm()
    assert torch.equal(ours[1], theirs[1])


def test_under_a_loss_scaler_it_unscales_and_skips_an_overflow():
    def step(scaler, factor):
        torch.manual_seed(0)
        weights = [torch.ones(8, 8, requires_grad=True), torch.ones(8, requires_grad=True)]
        groups = [{"params": weights[:1], "muon": True, "momentum": 0.9}, {"params": weights[1:]}]
        optimizer = Muon(groups, torch.float32, lr=0.1, weight_decay=0, fused=True)
        loss = sum((weight * torch.randn_like(weight)).sum() for weight in weights)
        scaler.scale(factor * loss).backward()
        scaler.step(optimizer)
        return *weights, optimizer.state[weights[0]]["momentum"]

    plain = step(torch.amp.GradScaler("cpu", enabled=False), 1)
    torch.testing.assert_close(step(torch.amp.GradScaler("cpu"), 1), plain)
    skipped = step(torch.amp.GradScaler("cpu"), torch.inf)
    assert [tensor.unique().tolist() for tensor in skipped] == [[1], [1], [0]]
