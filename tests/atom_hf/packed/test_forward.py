import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM

from atom_hf import hardware
from atom_hf.packed import attention
from atom_hf.packed.batch import Capacity, PackedBatch
from atom_hf.packed.forward import PackedForward
from atom_hf.packed.loss import summed_loss
from atom_hf.training.data.batches import collate


def llama(**changes):
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 99}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    return LlamaForCausalLM(LlamaConfig(**shape | heads | changes))


def sequences(lengths, prompt_share=0.4, seed=0):
    rng = np.random.default_rng(seed)
    return [
        {"input_ids": rng.integers(99, size=n), "trained": np.arange(n) >= int(n * prompt_share)}
        for n in lengths
    ]


def padded(rows):
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    labels = [
        i.masked_fill(~torch.tensor(r["trained"]), -100) for i, r in zip(ids, rows, strict=True)
    ]
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(i) for i in ids], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
    }


def loss_and_gradient(model, forward, batch, bf16=False):
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        model.zero_grad()
        loss = forward(**batch)["loss"]
    loss.backward()
    return loss.detach(), torch.cat([weight.grad.flatten() for weight in model.parameters()])


def assert_matches_stock(model, forward, rows):
    expected = loss_and_gradient(model, model, padded(rows))
    found = loss_and_gradient(model, forward, collate(rows))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@given(st.lists(st.sampled_from([2, 3, 17, 128, 129]), min_size=1, max_size=4), st.booleans())
def test_gradients_match_stock_llama_on_padded_batches(lengths, has_prompt):
    model = llama()
    assert_matches_stock(model, PackedForward(model), sequences(lengths, 0.4 * has_prompt))


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": True, "num_key_value_heads": 4},
        {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "head_dim": 16},
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}},
        {"vocab_size": 20_000},  # several chunks of logits
    ],
    ids=str,
)
def test_other_llamas_and_long_sequences_match_too(changes):
    model = llama(**changes)
    assert_matches_stock(model, PackedForward(model), sequences([530, 40]))


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("recompute", [False, True])
def test_recomputing_changes_no_gradient_from_step_to_step(recompute, tied):
    model = llama(tie_word_embeddings=tied)
    forward, rows = PackedForward(model, recompute=recompute), sequences([140, 9, 30])
    expected = loss_and_gradient(model, model, padded(rows))[1]
    trained = sum(row["trained"].sum() for row in rows)
    for scale in (1, 4):
        model.zero_grad()
        for part in (rows[:1], rows[1:]):
            (scale * forward(**collate(part), num_items_in_batch=trained)["loss"]).backward()
        found = torch.cat([weight.grad.flatten() for weight in model.parameters()])
        torch.testing.assert_close(found / scale, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_loss_keeps_its_digits_where_the_model_is_sure_or_badly_wrong(dtype):
    logits, targets = torch.tensor([[9.0, 0, 0], [25, 0, 0]]), torch.tensor([0, 1])
    ours, exact = logits.clone().requires_grad_(), logits.double().requires_grad_()
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        loss = summed_loss(ours, torch.eye(3), targets)
    expected = torch.nn.functional.cross_entropy(exact, targets, reduction="sum")
    (loss + expected).backward()
    assert loss.item() == pytest.approx(expected.item(), abs=0.005)
    torch.testing.assert_close(ours.grad.double(), exact.grad, rtol=0.01, atol=1e-9)


@pytest.mark.skipif(not hardware.can_compile("cpu"), reason="needs g++ and Python's headers")
@pytest.mark.parametrize("recompute", [False, True])
def test_the_compiled_pass_matches_for_any_number_of_tokens(recompute):
    model = llama()
    forward = PackedForward(model, compiled=True, recompute=recompute)
    assert_matches_stock(model, forward, sequences([140, 9]))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches_stock(model, forward, sequences([31, 20, 20]))


@pytest.mark.parametrize("lengths", [[20, 20], [31, 5, 17]])
def test_attention_through_sdpa_matches(monkeypatch, lengths):
    monkeypatch.setattr("atom_hf.packed.forward.attend", attention.bucketed_attention)
    model = llama()
    assert_matches_stock(model, PackedForward(model), sequences(lengths))


@given(st.lists(st.lists(st.integers(2, 140), min_size=1, max_size=4), min_size=2, max_size=2))
def test_padding_to_a_graphs_fixed_shapes_changes_no_gradient(steps):
    model, capacity = llama(), Capacity()

    def forward(input_ids, position_ids, labels, **unused):
        nonlocal capacity
        batch = PackedBatch.of(input_ids[0], position_ids[0], labels[0])
        capacity = batch.capacity(capacity)
        fixed = batch.padded(capacity)
        ids, _, cu_seqlens, _, targets, _ = fixed.tensors
        assert (len(ids), len(targets), len(cu_seqlens) - 1) == capacity[:3]
        assert (cu_seqlens[-1], batch.capacity(capacity)) == (len(ids), capacity)
        assert cu_seqlens.diff().max() <= capacity.longest
        return {"loss": PackedForward(model).summed_loss(fixed) / len(batch.tensors.targets)}

    for lengths in steps:
        assert_matches_stock(model, forward, sequences(lengths))


def test_a_stock_llama_takes_the_collators_batches():
    model = llama()
    assert_matches_stock(model, model, sequences([31, 5, 17]))


def test_bf16_gradients_are_about_as_near_to_fp32_as_stock_llamas(mini):
    model, tokenizer = copy.deepcopy(mini[0]), mini[1]
    ids = np.array(tokenizer.encode("Once upon a time, Lily saw a red bird in the park. " * 12))
    rows = [{"input_ids": ids, "trained": np.ones(len(ids), bool)}]
    exact = loss_and_gradient(model, model, padded(rows))[1]
    stock = loss_and_gradient(model, model, padded(rows), bf16=True)[1]
    ours = loss_and_gradient(model, PackedForward(model), collate(rows), bf16=True)[1]
    assert (ours - exact).norm() < 1.5 * (stock - exact).norm()


@pytest.mark.parametrize("training", [True, False])
def test_changing_one_example_leaves_its_neighbours_logits_unchanged(training):
    model = llama().train(training)

    def logits(rows):
        batch = collate(rows)
        with torch.set_grad_enabled(training):
            ids, positions = batch["input_ids"][0], batch["position_ids"][0]
            hidden = PackedForward(model).hidden_states(PackedBatch.of(ids, positions, ids))
            return model.lm_head(hidden).split([20, 20, 149])

    rows = sequences([20, 20, 150])
    before, after = logits(rows), logits([rows[0], sequences([20], seed=1)[0], rows[2]])
    assert [torch.equal(*pair) for pair in zip(before, after, strict=True)] == [True, False, True]


def test_a_word_weight_scales_those_tokens_gradients_and_not_the_logged_loss():
    model, (row,) = llama(), sequences([20])
    only = row | {"trained": np.isin(np.arange(20), [11, 15])}
    plain, alone = (loss_and_gradient(model, model, padded([one])) for one in (row, only))
    batch = collate([row | {"trained": row["trained"] + only["trained"].astype(int)}], 5)
    found = loss_and_gradient(model, PackedForward(model), batch)
    expected = plain[0], plain[1] + 4 * alone[1] * 2 / 12
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("has_flash", [True, False])
def test_gpu_attention_saves_no_more_for_rows_together_than_alone(monkeypatch, has_flash):
    """On meta tensors, which check the CUDA operators' arguments and give their shapes."""
    monkeypatch.setattr(attention, "_has_flash_attention", lambda query: has_flash)

    def saved_bytes(lengths):
        positions = torch.cat([torch.arange(length) for length in lengths])
        batch = PackedBatch.of(positions, positions, positions).to(torch.device("meta"))
        options = {"device": "meta", "dtype": torch.float16, "requires_grad": True}
        inputs = [torch.empty(len(positions), heads, 64, **options) for heads in (9, 3, 3)]
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: sizes.append(tensor.nbytes) or tensor, lambda tensor: tensor
        ):
            output = attention.varlen_attention(*inputs, batch, 0.0)
        output.sum().backward()
        assert output.shape == inputs[0].shape
        assert all(tensor.grad.shape == tensor.shape for tensor in inputs)
        return sum(sizes)

    assert saved_bytes([1000] + [30] * 50) < 1.5 * (saved_bytes([1000]) + 50 * saved_bytes([30]))
