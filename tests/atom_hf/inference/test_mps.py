import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch

import atom_hf
from atom_hf.inference.torch_decoder import BackgroundTorchDecoder


def test_callers_take_turns_on_a_macs_gpu(tiny, monkeypatch):
    inside, crowds = [], []

    def as_on_mps(model, quantize):
        decoder = BackgroundTorchDecoder(SimpleNamespace(device=torch.device("mps")))
        decoder.model = model
        return decoder

    def linger(*unused):
        inside.append(None)
        time.sleep(0.01)
        crowds.append(len(inside))
        inside.pop()

    def write(prompt):
        return atom_hf.generate_text(*tiny, prompt, min_new_tokens=5, max_new_tokens=5)

    monkeypatch.setattr("atom_hf.inference.completer.choose_decoder", as_on_mps)
    with tiny[0].lm_head.register_forward_hook(linger), ThreadPoolExecutor(4) as users:
        list(users.map(write, ["Once"] * 4))
    assert crowds == [1] * 20
