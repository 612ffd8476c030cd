import copy

import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaConfig, LlamaForCausalLM

import atom_hf
from atom_hf.inference.static_decoder import StaticDecoder, StaticForward, can_decode_statically
from tests.support import through_torch

torch.manual_seed(0)
SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 99}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
LLAMA = LlamaForCausalLM(LlamaConfig(**SHAPE | HEADS)).eval()
TOKENS = st.lists(st.integers(0, 98), min_size=1, max_size=5)


@given(st.data(), st.integers(1, 5))
@torch.inference_mode()
def test_ragged_rows_that_leave_get_a_stock_llamas_logits(data, count):
    forward, rows = StaticForward(LLAMA, count, 20), [[] for _ in range(count)]
    for _ in range(3):
        new = [data.draw(TOKENS) for _ in rows]
        rows = [row + tokens for row, tokens in zip(rows, new, strict=True)]
        keep = min(map(len, new))
        expected = torch.cat([LLAMA(torch.tensor([row])).logits[:, -keep:] for row in rows])
        torch.testing.assert_close(forward(new, keep), expected, atol=1e-4, rtol=1e-4)
        kept = sorted(data.draw(st.sets(st.integers(0, len(rows) - 1), min_size=1)))
        forward.keep_rows(kept)
        rows = [rows[index] for index in kept]


def test_it_writes_what_the_engine_writes_past_the_context(tiny, monkeypatch):
    asked = {"prompt": ["Once upon a time", "Tom"], "seed": 1, "min_new_tokens": 80}
    expected = atom_hf.generate_text(*tiny, max_new_tokens=80, **asked)
    choice = "atom_hf.inference.completer.choose_decoder"
    monkeypatch.setattr(choice, lambda model, quantize: StaticDecoder(model))
    assert atom_hf.generate_text(*tiny, max_new_tokens=80, **asked) == expected


def test_a_model_with_a_hook_is_left_to_its_own_forward():
    model = copy.deepcopy(LLAMA)
    assert can_decode_statically(model)
    with through_torch(model):
        assert not can_decode_statically(model)
