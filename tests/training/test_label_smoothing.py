import copy

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers.models.llama import modeling_llama

from atom_hf.data.encoding import WEIGHTED
from atom_hf.packed.collator import collate
from atom_hf.training.forward import TrainingForward
from tests.support import logged, record_of


@pytest.mark.parametrize(("smoothing", "word_weight"), [(0.1, 1), (0.5, 3)])
def test_the_loss_and_gradients_are_torchs(tiny, as_stock, smoothing, word_weight):
    rng, stock = np.random.default_rng(0), as_stock(tiny[0])
    rows = [
        {"input_ids": rng.integers(384, size=n), "trained": rng.choice([0, 1, WEIGHTED], n)}
        for n in (30, 5, 17)
    ]
    batch, ours = collate(rows, word_weight), copy.deepcopy(stock)
    forward = TrainingForward(ours)
    forward.smoothing = smoothing
    (found := forward(**batch, num_items_in_batch=1)["loss"]).backward()

    logits = torch.cat([stock(torch.tensor(row["input_ids"])[None]).logits[0] for row in rows])
    labels, weights = batch["labels"][0], batch.get("weights", torch.ones_like(batch["labels"]))[0]
    losses = cross_entropy(logits[:-1], labels[1:], reduction="none", label_smoothing=smoothing)
    (losses * weights[1:]).sum().backward()
    assert found.item() == pytest.approx(losses.sum().item(), rel=1e-5)
    for weight, expected in zip(ours.parameters(), stock.parameters(), strict=True):
        assert (weight.grad - expected.grad).norm() < 1e-4 * expected.grad.norm()


def test_a_smoothed_run_makes_no_dense_mask_and_validates_plainly(
    cli, commands, tmp_path, monkeypatch
):
    lengths, make_mask = [], modeling_llama.create_causal_mask

    def recorded(**options):
        if torch.is_grad_enabled():
            lengths.append(options["inputs_embeds"].shape[1])
        return make_mask(**options)

    monkeypatch.setattr(modeling_llama, "create_causal_mask", recorded)
    plain, smoothed = runs = tmp_path / "plain", tmp_path / "smoothed"
    for run, factor in zip(runs, (0, 0.5), strict=True):
        flags = ("--label_smoothing_factor", factor, "--max_steps", 1)
        cli(*commands["sft"], *flags, "--output_dir", run)
    assert not lengths
    assert logged(smoothed) != pytest.approx(logged(plain), rel=0.01)
    assert len({record_of(run)["results"]["eval_loss_before"] for run in runs}) == 1


def test_liger_is_refused_since_the_packed_pass_would_skip_it(refusal, commands):
    assert "already fuses" in refusal(*commands["sft"], "--use_liger_kernel")
