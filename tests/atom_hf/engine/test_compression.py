"""bf16 weights in 12 bits: every one comes back exactly, however odd."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from atom_hf.engine.layout import BFLOAT16, COMPRESSED, INPUTS, address
from atom_hf.engine.scheduler import Engine
from atom_hf.engine.thread_pool import THREAD_POOL
from benchmarks.accuracy import engine_of
from tests.atom_hf.engine.support import compressing, next_logits, random_llama, worst_error

LARGEST = torch.finfo(torch.bfloat16).max
ODD = [0.0, -0.0, 1e-40, 2e-38, -1e-30, 3e-7, -(2.0**-17), 2.0**-15, 2.0**-14]


def read_back(model, rows):
    """The head, as the kernel multiplies it with each unit vector, that many at a time."""
    with compressing():
        batch = engine_of(model).batcher.batch
    step, width, columns = batch.weights.program[-3:-2], model.config.hidden_size, []
    batch.load([], rows, rows)
    for unit_vectors in np.eye(width, dtype=np.float32).reshape(-1, rows, width):
        batch.buffers[INPUTS, :rows, :width] = unit_vectors
        THREAD_POOL.run(batch.job, address(step), 1)
        columns.append(batch.logits[:rows, : model.config.vocab_size].copy())
    return step["format"][0], torch.from_numpy(np.concatenate(columns).T)


@settings(max_examples=20)
@given(
    odd=st.lists(
        st.tuples(st.integers(0, 40), st.integers(0, 71), st.sampled_from(ODD)), max_size=5
    ),
    scales=st.lists(st.sampled_from([0, 1e-30, 1e30, -1]), max_size=4),
    rows=st.sampled_from([1, 3, 12]),
)
def test_every_weight_comes_back_exactly(odd, scales, rows):
    model = random_llama()
    head = model.lm_head.weight
    head.copy_(head.sign() * (head.abs() + 1e-3))
    head[300] = head[300] / head[300].abs().max() * LARGEST
    for output, scale in enumerate(scales):
        head[100 + output] *= scale
    for output, source, value in odd:
        head[output, source] = value
    form, found = read_back(model.bfloat16().float(), rows)
    assert form == COMPRESSED
    assert torch.equal(found, model.lm_head.weight)


@pytest.mark.parametrize("value", [0, 1e-39])
def test_a_matrix_with_too_many_tiny_weights_stays_in_bf16(value):
    model = random_llama()
    model.lm_head.weight[290:, ::2] = value
    form, found = read_back(model.bfloat16().float(), 1)
    assert form == BFLOAT16
    assert torch.equal(found, model.lm_head.weight)
    with compressing():
        assert worst_error(model, [5, 1]) < 1e-4


def test_a_sequence_gets_the_same_bits_alone_and_in_a_batch():
    model, prompt = random_llama(), [5, 9, 200]
    for layer in model.model.layers:
        layer.mlp.up_proj.weight[3, 4] = layer.mlp.down_proj.weight[5, 6] = 1e-9
    with compressing():
        engine = engine_of(model.bfloat16().float())
    together = next_logits(engine, [prompt] * 13)
    assert (next_logits(Engine(engine.weights), [prompt]) == together).all()
