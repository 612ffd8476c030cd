import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from atom_hf.packed.sampled_loss import CandidateSampler, sampled_losses

CPU = torch.device("cpu")


@given(st.lists(st.integers(0, 10**7), min_size=2, max_size=40), st.data())
def test_a_draw_is_of_different_tokens_at_their_stated_chances(counts, data):
    size = data.draw(st.integers(1, len(counts) - 1))
    sampler, rng = CandidateSampler(np.array(counts), size), np.random.default_rng(0)
    drawn = np.zeros(len(counts))
    for _ in range(200):
        ids, _, columns = sampler.draw(rng, CPU)
        assert columns[ids].tolist() == list(range(size))
        drawn[ids.numpy()] += 1 / 200
    assert sampler.chances.sum() == pytest.approx(size)
    assert drawn[sampler.ids] == pytest.approx(sampler.chances, abs=0.15)


def problem():
    torch.manual_seed(0)
    hidden, head = (torch.randn(rows, 4, requires_grad=True) for rows in (30, 20))
    return hidden, head, torch.arange(30) % 20


def test_the_odds_against_a_target_are_right_on_average():
    hidden, head, targets = problem()
    sampler, rng = CandidateSampler(400 // np.arange(1, 21), 10), np.random.default_rng(0)
    with torch.no_grad():
        draws = [sampled_losses(hidden, head, targets, sampler.draw(rng, CPU)) for _ in range(3000)]
        exact = cross_entropy(hidden @ head.T, targets, reduction="none")
    torch.testing.assert_close(torch.stack(draws).exp().mean(0), exact.exp(), rtol=0.1, atol=0)


def test_with_every_token_drawn_the_loss_and_gradients_are_torchs():
    hidden, head, targets = problem()
    candidates = CandidateSampler(np.arange(20), 20).draw(np.random.default_rng(0), CPU)
    found, expected = (
        (loss, *torch.autograd.grad(loss.sum(), (hidden, head)))
        for loss in (
            sampled_losses(hidden, head, targets, candidates),
            cross_entropy(hidden @ head.T, targets, reduction="none"),
        )
    )
    torch.testing.assert_close(found, expected)


def test_bf16_gives_nearly_the_same():
    hidden, head, targets = problem()
    candidates = CandidateSampler(np.arange(20), 8).draw(np.random.default_rng(0), CPU)
    results = []
    for is_narrow in (True, False):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_narrow):
            losses = sampled_losses(hidden, head, targets, candidates)
        results.append((losses, *torch.autograd.grad(losses.sum(), (hidden, head))))
    torch.testing.assert_close(*results, atol=0.06, rtol=0.03)
